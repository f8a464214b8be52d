"""The registry of built-in ops. Imports no torch."""

RECURRENCES = (
    "linear_attention_backward", "ssd_backward", "gla_backward", "gdn_backward", "kda_backward", "gdn2_backward",
    "gdn_forward",
)  # fmt: skip
BUILT_IN = {
    **dict.fromkeys(RECURRENCES, "recurrence"),
    **dict.fromkeys(("matmul", "attention", "flash_attention"), "dense"),
    **dict.fromkeys(("softmax", "layernorm", "layernorm_backward", "rmsnorm", "l2norm"), "rows"),
    **dict.fromkeys(("sum", "cumsum", "cross_entropy"), "rows"),
    **dict.fromkeys(("gelu", "silu", "relu", "leaky_relu", "elu", "sigmoid", "tanh"), "activations"),
}
"""Each built-in op, and the module that defines it under that name."""
