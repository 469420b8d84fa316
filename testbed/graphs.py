"""Tiny ONNX embedding models, and what NumPy says that they give."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

MINILM, MINILM_REFERENCE = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
LETTERS = "abcdefghijklmnopqrstuvwxyz"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
DIMENSIONS, POSITIONS = 24, 64
TABLE, PLACES = (
    np.random.default_rng(rows).normal(size=(rows, DIMENSIONS)).astype(np.float32)
    for rows in (len(WORDS), POSITIONS)
)
INPUTS = "int64[b, n] input_ids, int64[b, n] attention_mask"
OUTPUTS = f"float[b, n, {DIMENSIONS}] last_hidden_state"
# Every token's state depends on its place, and on the other tokens that the mask lets through.
STATES = """
    zero = Constant<value_ints=[0]>()
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    first = Constant<value_int=0>()
    step = Constant<value_int=1>()
    sizes = Shape(input_ids)
    width = Gather(sizes, step)
    positions = Range(first, width, step)
    words = Gather(table, input_ids)
    placed = Gather(places, positions)
    own = Add(words, placed)
    flags = Cast<to=1>(attention_mask)
    mask = Unsqueeze(flags, two)
    seen = Mul(own, mask)
    context = ReduceSum(seen, one)
    blurred = Tanh(context)
    states = Add(own, blurred)
"""
SETTINGS = {
    "config.json": {"max_position_embeddings": POSITIONS},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
}
PLAIN = "last_hidden_state = Identity(states)"


def tokenizer():
    made = Tokenizer(models.WordPiece({word: id for id, word in enumerate(WORDS)}))
    made.normalizer, made.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return made


def save_graph(folder, ending=PLAIN, inputs=INPUTS, outputs=OUTPUTS, data=None, settings=None):
    """`ending` is in ONNX's text form. `data` is where it says that its table is.

    `settings` has what to write into further files, or None for one of SETTINGS to leave out.
    """
    from onnx import external_data_helper, numpy_helper, parser

    head = '<ir_version: 9, opset_import: ["": 18, "acme": 1]>'
    model = parser.parse_model(f"{head} tiny ({inputs}) => ({outputs}) {{ {STATES} {ending} }}")
    table, places = (
        numpy_helper.from_array(TABLE, "table"),
        numpy_helper.from_array(PLACES, "places"),
    )
    (folder / "onnx").mkdir(parents=True)
    if data:
        (folder / "onnx" / data).write_bytes(table.raw_data)
        external_data_helper.set_external_data(table, str(data), 0, len(table.raw_data))
        table.ClearField("raw_data")
    model.graph.initializer.extend([table, places])
    (folder / "onnx" / "model.onnx").write_bytes(model.SerializeToString())
    tokenizer().save(str(folder / "tokenizer.json"))
    for name, value in (SETTINGS | (settings or {})).items():
        if value is None:
            continue
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))
    return folder


def modules(*kinds):
    return [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", *kinds)]


def expected(text, pooling="mean", normalize=True):
    tokens = tokenizer().encode(text).ids if isinstance(text, str) else text
    own = TABLE[tokens] + PLACES[: len(tokens)]
    states = own + np.tanh(own.sum(0))
    pooled = {"mean": states.mean(0), "max": states.max(0), "cls": states[0], "last": states[-1]}
    return pooled[pooling] / (np.linalg.norm(pooled[pooling]) if normalize else 1)


def minilm_folder():
    from huggingface_hub import snapshot_download

    return snapshot_download(MINILM, allow_patterns=["*.json", "onnx/model.onnx"])
