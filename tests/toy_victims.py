"""Toy victims with the less usual tokenizers and architectures."""

import io
import json

import sentencepiece
import toys
import transformers

from heron_bench.models.checkpoint import seeded

_SEQ2SEQ = {"vocab_size": len(toys.VOCABULARY), "d_model": 32, "pad_token_id": 0}
_SEQ2SEQ |= {"bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
_SIZES = {
    "bart": {
        f"{half}_{key}": size
        for half in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    | {"max_position_embeddings": 128, "init_std": 0.2},
    "t5": {"num_layers": 1, "num_heads": 2, "d_kv": 16, "d_ff": 32},
}


def encoder_decoder(family):
    config = transformers.AutoConfig.for_model(family, **_SEQ2SEQ, **_SIZES[family])
    with seeded(0):
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def python_tokenizer(folder):
    """The toy vocabulary behind a tokenizer that is written in Python, as BERTweet's is."""
    (folder / "vocab.txt").write_text("\n".join(toys.VOCABULARY) + "\n")
    tokenizer = transformers.BertJapaneseTokenizer(
        str(folder / "vocab.txt"), do_lower_case=True, word_tokenizer_type="basic"
    )
    assert not tokenizer.is_fast
    return tokenizer


def save_python_victim(folder):
    with seeded(0):
        transformers.AutoModel.from_config(toys.config("bert")).save_pretrained(folder)
    python_tokenizer(folder).save_pretrained(folder)


def save_sentencepiece_victim(folder):
    """A DeBERTa-v3 as it is published: its tokenizer is spm.model, with no tokenizer.json."""
    texts = [text for text, _ in toys.tickets(300, 3)] + [" ".join(toys.LETTERS[:26])]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=80,
        hard_vocab_limit=False,
        character_coverage=1,
        minloglevel=2,
        user_defined_symbols="[MASK]",
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    sizes = {"hidden_size": 32, "pooler_hidden_size": 32, "intermediate_size": 32}
    config = transformers.DebertaV2Config(
        vocab_size=80, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.1, **sizes
    )
    with seeded(0):
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    (folder / "spm.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"vocab_type": "spm"}')


def edit_json(path, **changes):
    """A value of None removes its key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
