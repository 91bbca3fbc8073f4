"""The tables for BERT and GPT-2. Another architecture is another table."""

from laminax.models.bert import BERT
from laminax.models.gpt2 import GPT2
from laminax.models.pretrained.family import Family, Place, Places, dense, norm, table


def _bert_body(n_layers: int) -> Places:
    places = {
        **table("embeddings.word_embeddings", "embeddings/tokens"),
        **table("embeddings.token_type_embeddings", "embeddings/types"),
        **table("embeddings.position_embeddings", "embeddings/positions"),
        **norm("embeddings.LayerNorm", "embeddings/norm"),
        **dense("pooler.dense", "pooler"),
    }
    for index in range(n_layers):
        theirs, ours = f"encoder.layer.{index}", f"block_{index}"
        places |= {
            **dense(f"{theirs}.attention.self.query", f"{ours}/attention/query"),
            **dense(f"{theirs}.attention.self.key", f"{ours}/attention/key"),
            **dense(f"{theirs}.attention.self.value", f"{ours}/attention/value"),
            **dense(f"{theirs}.attention.output.dense", f"{ours}/attention/output"),
            **norm(f"{theirs}.attention.output.LayerNorm", f"{ours}/attention_norm"),
            **dense(f"{theirs}.intermediate.dense", f"{ours}/feed_forward/hidden"),
            **dense(f"{theirs}.output.dense", f"{ours}/feed_forward/output"),
            **norm(f"{theirs}.output.LayerNorm", f"{ours}/feed_forward_norm"),
        }
    return places


_MASKED_LM = {
    **dense("cls.predictions.transform.dense", "head/masked_lm/transform"),
    **norm("cls.predictions.transform.LayerNorm", "head/masked_lm/norm"),
    "cls.predictions.bias": Place(("head/masked_lm/logits/bias",)),
}

BERT_FAMILY = Family(
    build=BERT,
    settings={
        "d_model": ("hidden_size", 768),
        "vocab_size": ("vocab_size", 30522),
        "max_len": ("max_position_embeddings", 512),
        "type_vocab_size": ("type_vocab_size", 2),
        "n_heads": ("num_attention_heads", 12),
        "d_ff": ("intermediate_size", 3072),
        "n_layers": ("num_hidden_layers", 12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "ff_activation": ("hidden_act", "gelu"),
        "epsilon": ("layer_norm_eps", 1e-12),
        "pad_id": ("pad_token_id", 0),
    },
    fixed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "directionality": "bidi",
        "pruned_heads": {},
        "quantization_config": None,
        "auto_map": None,
        "transformers_weights": None,
    },
    tasks={
        "encoder": "BertModel",
        "embedding": "BertModel",
        "classification": "BertForSequenceClassification",
        "regression": "BertForSequenceClassification",
        "tagging": "BertForTokenClassification",
        "masked_lm": "BertForMaskedLM",
        "pretraining": "BertForPreTraining",
    },
    prefix="bert.",
    body=_bert_body,
    heads={
        "classification": dense("classifier", "head/classifier"),
        "regression": dense("classifier", "head/regressor"),
        "tagging": dense("classifier", "head/tagger"),
        "masked_lm": _MASKED_LM,
        "pretraining": _MASKED_LM | dense("cls.seq_relationship", "head/next_sentence"),
    },
    respellings={
        # Google's TensorFlow checkpoints.
        r"^output_(weights|bias)$": r"classifier/\g<0>",
        r"/layer_(\d+)/": r"/layer/\1/",
        r"/\w+_embeddings$": r"\g<0>/weight",
        r"/(kernel|output_weights)$": "/weight",
        r"/output_bias$": "/bias",
        "/": ".",
        # Those, and the first conversions of them.
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    },
    skipped={
        r"/(adam_[mv]|Adam(_1)?|AdamWeightDecayOptimizer(_1)?|lamb_[mv])$": "optimizer slots",
        r"^(global_step|beta[12]_power)$": "training progress",
        r"\.(position_ids|token_type_ids)$": "constants",
        r"^cls\.predictions\.decoder\.": "copies of tied weights",
    },
)


def _gpt2_body(n_layers: int) -> Places:
    def linear(theirs: str, *ours: str) -> Places:
        return dense(theirs, *ours, is_transposed=False)

    places = table("wte", "embedding") | table("wpe", "positions") | norm("ln_f", "norm")
    for index in range(n_layers):
        theirs, ours = f"h.{index}", f"block_{index}"
        places |= {
            **norm(f"{theirs}.ln_1", f"{ours}/attention_norm"),
            **linear(
                f"{theirs}.attn.c_attn", *(f"{ours}/attention/{it}" for it in ("query", "key", "value"))
            ),
            **linear(f"{theirs}.attn.c_proj", f"{ours}/attention/output"),
            **norm(f"{theirs}.ln_2", f"{ours}/feed_forward_norm"),
            **linear(f"{theirs}.mlp.c_fc", f"{ours}/feed_forward/hidden"),
            **linear(f"{theirs}.mlp.c_proj", f"{ours}/feed_forward/output"),
        }
    return places


GPT2_FAMILY = Family(
    build=GPT2,
    settings={
        "vocab_size": ("vocab_size", 50257),
        "d_model": ("n_embd", 768),
        "d_ff": ("n_inner", None),
        "n_layers": ("n_layer", 12),
        "n_heads": ("n_head", 12),
        "max_len": ("n_positions", 1024),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "ff_activation": ("activation_function", "gelu_new"),
        "epsilon": ("layer_norm_epsilon", 1e-5),
        "eos_id": ("eos_token_id", 50256),
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
        "pruned_heads": {},
        "quantization_config": None,
        "auto_map": None,
        "transformers_weights": None,
    },
    tasks={"language_model": "GPT2LMHeadModel"},
    prefix="transformer.",
    body=_gpt2_body,
    heads={},
    respellings={},
    skipped={r"\.attn\.(masked_)?bias$": "constants", r"^lm_head\.weight$": "copies of tied weights"},
)

FAMILIES = {"bert": BERT_FAMILY, "gpt2": GPT2_FAMILY}
