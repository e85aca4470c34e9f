//! The tokenizer classes of transformers: which one a model gets, and the steps that it builds.

use serde_json::{Value, json};

use super::added::AddedTokens;
use super::config::SpecialTokens;
use super::file::{TokenizerFile, VocabularyKind};
use super::find_step;
use super::pre_tokenizer::{PreTokenizer, byte_level};
use crate::config::Config;
use crate::error::Result;

const CLASS: &str = "tokenizer_class";
const PREFIX_SPACE: &str = "add_prefix_space";
const LOWER_CASE: &str = "do_lower_case";

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Takes the steps of `tokenizer.json` as they are.
    Generic,
    /// A class that is not known here. It is treated as the generic one.
    Unknown,
    Bert,
    CodeLlama,
    Gpt2,
    GptNeoX,
    Llama,
    MpNet,
    Qwen2,
    Roberta,
    T5,
    XlmRoberta,
}

/// The classes by their names, without `Fast` at the end.
const CLASSES: [(&str, Class); 21] = [
    ("BartTokenizer", Class::Roberta),
    ("BertTokenizer", Class::Bert),
    ("BloomTokenizer", Class::Generic),
    ("CodeGenTokenizer", Class::Gpt2),
    ("CodeLlamaTokenizer", Class::CodeLlama),
    ("ConvBertTokenizer", Class::Bert),
    ("DistilBertTokenizer", Class::Bert),
    ("ElectraTokenizer", Class::Bert),
    ("GPT2Tokenizer", Class::Gpt2),
    ("GPTNeoXTokenizer", Class::GptNeoX),
    ("LlamaTokenizer", Class::Llama),
    ("MPNetTokenizer", Class::MpNet),
    ("MobileBertTokenizer", Class::Bert),
    ("PreTrainedTokenizer", Class::Generic),
    ("PythonBackend", Class::Generic),
    ("Qwen2Tokenizer", Class::Qwen2),
    ("RobertaTokenizer", Class::Roberta),
    ("SqueezeBertTokenizer", Class::Bert),
    ("T5Tokenizer", Class::T5),
    ("TokenizersBackend", Class::Generic),
    ("XLMRobertaTokenizer", Class::XlmRoberta),
];

fn declared_class<'a>(options: &'a Config, config: &'a Config) -> Result<Option<Class>> {
    let name: Option<&str> = options.optional(CLASS)?.or(config.optional(CLASS)?);
    Ok(name.map(|name| {
        let known = CLASSES
            .iter()
            .find(|(known, _)| *known == name.trim_end_matches("Fast"));
        known.map_or(Class::Unknown, |&(_, class)| class)
    }))
}

fn default_class(model_type: &str) -> Class {
    match model_type {
        "bert" | "convbert" | "distilbert" | "electra" | "mobilebert" | "nomic_bert"
        | "squeezebert" => Class::Bert,
        "bloom" | "llama" => Class::Generic,
        "gpt2" | "gptj" | "opt" => Class::Gpt2,
        "gpt_neox" => Class::GptNeoX,
        "mpnet" => Class::MpNet,
        "qwen2" | "qwen3" | "qwen3_moe" => Class::Qwen2,
        "roberta" => Class::Roberta,
        "t5" => Class::T5,
        "xlm-roberta" => Class::XlmRoberta,
        _ => Class::Unknown,
    }
}

impl Class {
    /// The class that transformers would use. `options` is `tokenizer_config.json`, and `config` is
    /// the model's `config.json`.
    pub fn choose(options: &Config, config: &Config, file: &TokenizerFile) -> Result<Self> {
        let class = match config.or("model_type", "")? {
            // For these two, transformers overrules the class that the files state.
            "mistral" => Self::Generic,
            "qwen2" => Self::Qwen2,
            model_type => declared_class(options, config)?.unwrap_or(default_class(model_type)),
        };
        // The steps of a class would make nonsense of a vocabulary of another kind.
        Ok(if class.kind().is_none_or(|kind| kind == file.kind()) {
            class
        } else {
            Self::Generic
        })
    }

    /// Fails unless the class is BERT's. Other tokenizers have a `vocab.txt` too, but split a text
    /// or add special tokens in their own way.
    pub fn expect_bert(options: &Config, config: &Config) -> Result<()> {
        let class = declared_class(options, config)?;
        if class.unwrap_or(default_class(config.or("model_type", "bert")?)) == Self::Bert {
            return Ok(());
        }
        let comment = "but only BERT's tokenizer is built from a `vocab.txt`; add the model's `tokenizer.json`";
        Err(match (class, options.value(CLASS)) {
            (None, _) => config.error("model_type", comment),
            (Some(_), None) => config.error(CLASS, comment),
            (Some(_), Some(_)) => options.error(CLASS, comment),
        })
    }

    fn kind(self) -> Option<VocabularyKind> {
        match self {
            Self::Generic | Self::Unknown => None,
            Self::Bert | Self::MpNet => Some(VocabularyKind::WordPiece),
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Roberta => {
                Some(VocabularyKind::ByteLevelBpe)
            }
            Self::CodeLlama | Self::Llama => Some(VocabularyKind::CharacterBpe),
            Self::T5 | Self::XlmRoberta => Some(VocabularyKind::Unigram),
        }
    }

    /// Whether this class keeps only the vocabulary of `tokenizer.json`, and builds the other steps
    /// itself.
    pub fn rebuilds(self) -> bool {
        self.kind().is_some()
    }

    /// The special token called `name`, for a `tokenizer_config.json` that does not give one.
    pub fn default_token<'a>(self, name: &str, file: &'a TokenizerFile) -> Option<&'a str> {
        Some(match (self, name.trim_end_matches("_token")) {
            (Self::CodeLlama, _) => Self::Llama.default_token(name, file)?,
            (Self::Generic | Self::Unknown | Self::Llama, "pad") => {
                file.padding["pad_token"].as_str()?
            }
            (Self::Bert | Self::MpNet, "unk") => "[UNK]",
            (Self::Bert, "sep") => "[SEP]",
            (Self::Bert, "pad") => "[PAD]",
            (Self::Bert, "cls") => "[CLS]",
            (Self::Bert, "mask") => "[MASK]",
            (Self::Gpt2 | Self::GptNeoX, "bos" | "eos" | "unk")
            | (Self::Qwen2, "eos" | "unk" | "pad") => "<|endoftext|>",
            (Self::GptNeoX, "pad") => "<|padding|>",
            (Self::Llama, "bos")
            | (Self::MpNet | Self::Roberta | Self::XlmRoberta, "bos" | "cls") => "<s>",
            (Self::Llama | Self::T5, "eos")
            | (Self::MpNet | Self::Roberta | Self::XlmRoberta, "eos" | "sep") => "</s>",
            (Self::Llama | Self::Roberta | Self::T5 | Self::XlmRoberta, "unk") => "<unk>",
            (Self::MpNet | Self::Roberta | Self::T5 | Self::XlmRoberta, "pad") => "<pad>",
            (Self::MpNet | Self::Roberta | Self::XlmRoberta, "mask") => "<mask>",
            _ => return None,
        })
    }

    /// Replaces the steps of `file` by those of this class.
    pub fn rebuild(
        self,
        file: &mut TokenizerFile,
        options: &Config,
        config: &Config,
        special: &SpecialTokens,
        added: &AddedTokens,
    ) -> Result<()> {
        let token = |name: &str| {
            let found = special
                .get(name)
                .and_then(|text| Some((text, added.id(text)?)));
            found.ok_or_else(|| options.invalid(name, "a token, which this tokenizer class needs"))
        };
        match self {
            Self::Generic => fix_mistral_regex(file, options, config)?,
            Self::Unknown => refuse_conflicting_options(file, options)?,
            Self::Bert | Self::MpNet => word_piece(file, options, token("unk_token")?.0)?,
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Roberta => {
                byte_level_bpe(self, file, options)?
            }
            Self::CodeLlama => llama(file, options.or(PREFIX_SPACE, true)?, false),
            Self::Llama => llama(
                file,
                options.or(PREFIX_SPACE, true)?,
                options.or("legacy", false)?,
            ),
            Self::T5 => unigram(file, 2, true),
            Self::XlmRoberta => unigram(file, 3, options.or(PREFIX_SPACE, true)?),
        }

        // The others keep the post-processor of the file, whatever `add_bos_token` and
        // `add_eos_token` say.
        match self {
            Self::Bert => {
                let cls = token("cls_token")?;
                let sep = token("sep_token")?;
                file.post_processor = json!({"type": "BertProcessing", "cls": cls, "sep": sep});
            }
            Self::MpNet | Self::Roberta => {
                file.post_processor = roberta_template(token("cls_token")?, token("sep_token")?)
            }
            Self::XlmRoberta => {
                file.post_processor = roberta_template(token("bos_token")?, token("eos_token")?)
            }
            Self::T5 => {
                file.post_processor = template_processor(
                    &["A", "end"],
                    &["A", "end", "B", "end"],
                    &[("end", token("eos_token")?)],
                )
            }
            Self::CodeLlama => {
                let start = [("start", token("bos_token")?)];
                file.post_processor =
                    template_processor(&["start", "A"], &["start", "A", "start", "B"], &start);
            }
            Self::GptNeoX => file.post_processor = Value::Null,
            _ => {}
        }

        let inputs: Option<Vec<&str>> = options.optional("model_input_names")?;
        if inputs.map_or(self == Self::Generic, |names| {
            !names.contains(&crate::graph_inputs::TOKEN_TYPE_IDS)
        }) {
            drop_token_types(&mut file.post_processor);
        }
        Ok(())
    }
}

fn word_piece(file: &mut TokenizerFile, options: &Config, unknown: &str) -> Result<()> {
    file.set_model_options(&json!({
        "type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    }));
    file.normalizer = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": options.or("tokenize_chinese_chars", true)?,
        "strip_accents": options.optional::<bool>("strip_accents")?,
        "lowercase": options.or(LOWER_CASE, true)?,
    });
    file.pre_tokenizer = json!({"type": "BertPreTokenizer"});
    file.decoder = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
    Ok(())
}

fn byte_level_bpe(class: Class, file: &mut TokenizerFile, options: &Config) -> Result<()> {
    file.set_model_options(&json!({"type": "BPE"}));
    file.normalizer = if matches!(class, Class::GptNeoX | Class::Qwen2) {
        json!({"type": "NFC"})
    } else {
        Value::Null
    };
    let mut steps = if class == Class::Qwen2 {
        PreTokenizer::Qwen2.steps()
    } else {
        PreTokenizer::Gpt2.steps()
    };
    steps
        .last_mut()
        .expect("the last step turns text into bytes")[PREFIX_SPACE] =
        options.or(PREFIX_SPACE, false)?.into();
    file.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
    file.decoder = byte_level(true);
    Ok(())
}

fn llama(file: &mut TokenizerFile, adds_space: bool, legacy: bool) {
    let scheme = match (adds_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    file.set_model_options(&json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true}));
    file.normalizer = Value::Null;
    file.pre_tokenizer = metaspace(scheme, false);
    file.decoder = super::pre_tokenizer::sentence_piece_decoder(adds_space);
}

fn unigram(file: &mut TokenizerFile, unknown_id: u32, adds_space: bool) {
    file.set_model_options(
        &json!({"type": "Unigram", "unk_id": unknown_id, "byte_fallback": false}),
    );
    file.normalizer = find_step(&file.normalizer, "Precompiled")
        .cloned()
        .unwrap_or_default();
    file.decoder = metaspace(if adds_space { "always" } else { "never" }, true);
    file.pre_tokenizer =
        json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, file.decoder]});
}

fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split})
}

/// Some of Mistral's files from before transformers 5 split words wrongly, and this setting repairs
/// them.
fn fix_mistral_regex(file: &mut TokenizerFile, options: &Config, config: &Config) -> Result<()> {
    let is_old = config.or("transformers_version", "4")?.starts_with('4');
    if options.is_set("fix_mistral_regex")
        && is_old
        && config.or("model_type", "")? == "mistral"
        && let Some(split) = file.pre_tokenizer.pointer_mut("/pretokenizers/0")
    {
        *split = PreTokenizer::Tekken.steps().swap_remove(0);
    }
    Ok(())
}

/// Fails if an option contradicts the steps of `file`, since an unknown class might follow either.
fn refuse_conflicting_options(file: &TokenizerFile, options: &Config) -> Result<()> {
    let lowers = find_step(&file.normalizer, "Lowercase").is_some()
        || find_step(&file.normalizer, "BertNormalizer")
            .is_some_and(|step| step["lowercase"] == true);
    let adds_space =
        find_step(&file.pre_tokenizer, "ByteLevel").and_then(|step| step[PREFIX_SPACE].as_bool());
    for (setting, in_file) in [(LOWER_CASE, Some(lowers)), (PREFIX_SPACE, adds_space)] {
        if let Some(in_file) = in_file
            && options.or(setting, in_file)? != in_file
        {
            let comment = "but `tokenizer.json` says otherwise, and it is not known which of them \
                           this tokenizer class follows; load the tokenizer in transformers and \
                           call `save_pretrained`, or remove the field";
            return Err(options.error(setting, comment));
        }
    }
    Ok(())
}

/// The text and the id of a token.
type Token<'a> = (&'a str, u32);

fn roberta_template(first: Token, last: Token) -> Value {
    template_processor(
        &["first", "A", "last"],
        &["first", "A", "last", "last", "B", "last"],
        &[("first", first), ("last", last)],
    )
}

/// A post-processor that lays out the texts `A` and `B` with `tokens`, all of them of type 0.
fn template_processor(single: &[&str], pair: &[&str], tokens: &[(&str, Token)]) -> Value {
    let pieces = |names: &[&str]| -> Value {
        let kind = |name: &str| {
            if matches!(name, "A" | "B") {
                "Sequence"
            } else {
                "SpecialToken"
            }
        };
        names
            .iter()
            .map(|&name| json!({kind(name): {"id": name, "type_id": 0}}))
            .collect()
    };
    let tokens = tokens
        .iter()
        .map(|&(name, (text, id))| (name, json!({"id": name, "ids": [id], "tokens": [text]})));
    json!({
        "type": "TemplateProcessing",
        "single": pieces(single),
        "pair": pieces(pair),
        "special_tokens": tokens.collect::<Value>(),
    })
}

/// Sets all token types to 0, which is what a model assumes if it is given none.
fn drop_token_types(processor: &mut Value) {
    if processor["type"] == "BertProcessing" {
        let token = |key: &str| {
            Some((
                processor[key][0].as_str()?,
                u32::try_from(processor[key][1].as_u64()?).ok()?,
            ))
        };
        if let (Some(cls), Some(sep)) = (token("cls"), token("sep")) {
            *processor = template_processor(
                &["cls", "A", "sep"],
                &["cls", "A", "sep", "B", "sep"],
                &[("cls", cls), ("sep", sep)],
            );
        }
    }
    for piece in processor
        .get_mut("pair")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        for pointer in ["/Sequence/type_id", "/SpecialToken/type_id"] {
            if let Some(type_id) = piece.pointer_mut(pointer) {
                *type_id = 0.into();
            }
        }
    }
}
