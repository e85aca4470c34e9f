//! The names that transformers and sentence-transformers give to the files of a model.

/// The architecture and its sizes.
pub const CONFIG: &str = "config.json";
/// The defaults for generating text. Only a language model has this file.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// Marks a folder as a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The weights, if they are in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// Lists the shards of the weights, if there are several.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// A tokenizer in the format of the `tokenizers` library.
pub const TOKENIZER: &str = "tokenizer.json";
/// The class of the tokenizer, its options and its special tokens.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// What older BERT models have in place of a `tokenizer.json`: a word piece on each line.
pub const WORD_PIECES: &str = "vocab.txt";
/// Where older tokenizers list their added tokens.
pub const ADDED_TOKENS: &str = "added_tokens.json";
/// Where older tokenizers name their special tokens.
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
/// The default chat template.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The chat template for conversations with tools.
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// How images are resized and normalized.
pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// The list of a sentence-transformers model's modules, such as pooling.
pub const MODULES: &str = "modules.json";
/// The options of a sentence-transformers model as a whole.
pub const SENTENCE_TRANSFORMERS_CONFIG: &str = "config_sentence_transformers.json";
/// The options of a sentence-transformers model's first module, under each name that the file has
/// had. The first that exists is used.
pub const SENTENCE_MODULE_CONFIGS: [&str; 7] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];

/// Every file that is read beside a model's weights. The hub client downloads these, and the
/// compile cache watches them.
pub(crate) const COMPANIONS: [&str; 20] = [
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODULES,
    CHAT_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
    WORD_PIECES,
    ADDED_TOKENS,
    SENTENCE_TRANSFORMERS_CONFIG,
    PREPROCESSOR_CONFIG,
    SPECIAL_TOKENS_MAP,
    SENTENCE_MODULE_CONFIGS[0],
    SENTENCE_MODULE_CONFIGS[1],
    SENTENCE_MODULE_CONFIGS[2],
    SENTENCE_MODULE_CONFIGS[3],
    SENTENCE_MODULE_CONFIGS[4],
    SENTENCE_MODULE_CONFIGS[5],
    SENTENCE_MODULE_CONFIGS[6],
];
