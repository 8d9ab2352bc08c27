"""The operators that torch expects of an accelerator and the CPU lacks, and autocast's lists."""

import torch

_LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm
    scaled_dot_product_attention _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
"""
_FULL_PRECISION = """
    exp expm1 log log10 log2 log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor softplus
    layer_norm native_layer_norm group_norm cosine_similarity nll_loss nll_loss2d kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits logsumexp cdist
    softmax.int log_softmax.int sum sum.dim_IntList prod cumsum linalg_vector_norm
"""
_libraries = []


def _dropout(values, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return (values * mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs = _biased(from_input, input_bias).chunk(3, 1)
    hiddens = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + update * (hidden - candidate), update


def register(backend):
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    aten.impl("native_dropout", _dropout, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
    for names in (_LOWER_PRECISION, _FULL_PRECISION):
        for name in names.split():
            backend.standin_autocast(name.encode(), names is _LOWER_PRECISION)
