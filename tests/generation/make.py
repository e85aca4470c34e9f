"""Saves a seeded miniature of a chat model, and what transformers generates with it and with the miniature of Flan-T5.

pip install torch transformers
python make.py
"""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers as hf

HERE = Path(__file__).parent
CHAT, T5 = HERE / "chat", HERE.parent / "checkpoints/flan-t5"

BOS, EOS, END_OF_TURN = "<s>", "</s>", "<|end|>"
CORPUS = 'the cat sat on the mat, and the café sent 言語 to the others: {"name": true, "size": 10}'
TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('unknown role ' + message.role) }}
    {% endif %}
{{ message.role.upper() }}: {{ message['content'] | trim }}<|end|>
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}"""

MESSAGES = [{"role": "system", "content": " be a cat "}, {"role": "user", "content": "café?"}]
PROMPTS = {CHAT: ["the cat", "言語 and", MESSAGES], T5: [[5, 9, 3, 17, 2], [20, 4, 2]]}
SETTINGS = [
    {},
    {"repetition_penalty": 1.5},
    {"beams": 2},
    {"beams": 4, "outputs": 4},
    {"beams": 3, "outputs": 2, "length_penalty": 0.0},
    {"beams": 3, "outputs": 3, "length_penalty": 2.0, "repetition_penalty": 1.3},
]
MAX_TOKENS = 16
THEIR_NAMES = {"beams": "num_beams", "outputs": "num_return_sequences"}


def save_tokenizer():
    tokenizer, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=290, special_tokens=[BOS, EOS, END_OF_TURN], initial_alphabet=byte_level.alphabet()
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    wrapped = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(CHAT)
    tokenizer.save(str(CHAT / "tokenizer.json"), pretty=False)


def save_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Like many real ones, it has more rows than its tokenizer has tokens.
    config = hf.LlamaConfig(**sizes, vocab_size=296, max_position_embeddings=512, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.4)
    # So that some answers end by themselves.
    model.lm_head.weight.data[1:3] *= 3
    model.generation_config.eos_token_id = [1, 2]
    model.to(torch.bfloat16).save_pretrained(CHAT)


def tokenize(prompt):
    if isinstance(prompt[0], int):
        return prompt
    tokenizer = hf.AutoTokenizer.from_pretrained(CHAT)
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def generate(model, tokens, settings):
    settings = {THEIR_NAMES.get(name, name): value for name, value in settings.items()}
    # Its cache fails for a T5 with more layers in the decoder than in the encoder.
    rows = model.generate(torch.tensor([tokens]), max_new_tokens=MAX_TOKENS, use_cache=False, **settings)
    ends = torch.tensor(model.generation_config.eos_token_id)
    for row in rows[:, 1 if model.config.is_encoder_decoder else len(tokens) :]:
        places = torch.isin(row, ends).nonzero()
        yield row[: places[0] + 1 if len(places) else None].tolist()


def cases():
    for folder, model_class in [(CHAT, hf.AutoModelForCausalLM), (T5, hf.AutoModelForSeq2SeqLM)]:
        model = model_class.from_pretrained(folder, dtype=torch.float32)
        for prompt in PROMPTS[folder]:
            for settings in SETTINGS:
                yield {
                    "model": str(folder.relative_to(HERE.parent)),
                    "prompt": prompt,
                    "prompt_ids": tokenize(prompt),
                    "settings": {"max_tokens": MAX_TOKENS, **settings},
                    "outputs": list(generate(model, tokenize(prompt), settings)),
                }


if __name__ == "__main__":
    shutil.rmtree(CHAT, ignore_errors=True)
    save_tokenizer()
    save_model()
    (HERE / "expected.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases()))
