"""LiLiCorr's network (arXiv 2608.20530), which scores how well each candidate follows each of the slot before.

A blocks, N drafts in a block, k candidates for each, H hidden size, d the network's width, F the factors' width.
With l a candidate's log-probability and r its rank, its state starts as

    token_proj(embedding) + pass_hidden_proj(h_j) + feature_mlp(feature_norm(φ)) + slot_embedding[j] + rank_embedding[r]
    φ = (l, exp l, l - l_best, r / (k - 1), [r = 0])

Pre-norm layers attend over all N·k candidates of a block, and `output_norm` gives x. With c made from the context's
last row, u = SiLU(factor_input_proj([x, c, x ⊙ c])), and candidate v after candidate w scores

    logit_scale · unit(out_head u_w) · unit(in_head u_v)

In the first slot, unit(anchor_out_head c) stands for the first factor. Modules have the names that engines load.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NUM_FEATURES = 5


class CorrelatorSizes(NamedTuple):
    """The fields are named as in a drafter's config, without the prefix. The defaults are the published ones."""

    candidate_topk: int = 8
    hidden_size: int = 1024
    num_layers: int = 2
    num_heads: int = 8
    mlp_ratio: float = 2.0
    factor_dim: int = 1024
    vector_eps: float = 1e-4
    logit_scale: float = 8.0

    @property
    def mlp_size(self) -> int:
        return int(self.hidden_size * self.mlp_ratio)


class Candidates(NamedTuple):
    """Each draft's best tokens by the backbone's logits, best first, and what else the network reads."""

    embedded: Tensor  # [A, N, k, H] their rows of the target's embedding
    log_probs: Tensor  # [A, N, k] over the whole vocabulary
    hidden: Tensor  # [A, N, H] the backbone's output
    context_rows: Tensor  # [A, H] the context's last row
    has_context: Tensor  # [A] bool; false for an anchor at position 0


class Factors(NamedTuple):
    """What the scores of a block are made from."""

    states: Tensor  # [A, N, k, d]: u
    incoming: Tensor  # [A, N, k, F]: unit(in_head u)
    start: Tensor  # [A, F]: unit(anchor_out_head c)


class _Mlp(nn.Module):
    def __init__(self, input_size: int, inner_size: int, output_size: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(input_size, inner_size)
        self.down_proj = nn.Linear(inner_size, output_size)

    def forward(self, rows: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(rows)))


class _Attention(nn.Module):
    """Unmasked attention with a trained bias on its scores."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, rows: Tensor, bias: Tensor) -> Tensor:
        """`rows` is [A, N·k, d], and `bias` [heads, N·k, N·k].

        Plain matmuls: a block has about a hundred candidates, and few fused kernels give the gradient of a bias.
        """
        projected = F.linear(rows, self.in_proj_weight, self.in_proj_bias)
        queries, keys, values = projected.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        scores = (queries * queries.shape[3] ** -0.5) @ keys.mT + bias
        attended = scores.softmax(3) @ values
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, sizes: CorrelatorSizes, norm_eps: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.attn_norm = nn.RMSNorm(width, norm_eps)
        self.attn = _Attention(width, sizes.num_heads)
        self.mlp_norm = nn.RMSNorm(width, norm_eps)
        self.mlp = _Mlp(width, sizes.mlp_size, width)

    def forward(self, rows: Tensor, bias: Tensor) -> Tensor:
        rows = rows + self.attn(self.attn_norm(rows), bias)
        return rows + self.mlp(self.mlp_norm(rows))


class Correlator(nn.Module):
    """The network. `forward` runs once for a block, and `outgoing` and `scores` once its predecessors are known."""

    def __init__(self, sizes: CorrelatorSizes, hidden_size: int, block_size: int, norm_eps: float) -> None:
        super().__init__()
        self.sizes = sizes
        width = sizes.hidden_size
        self.token_proj: nn.Module = nn.Identity()
        if width != hidden_size:
            self.token_proj = nn.Linear(hidden_size, width)
        self.pass_hidden_proj = nn.Linear(hidden_size, width)
        self.context_proj = nn.Linear(hidden_size, width)
        self.feature_norm = nn.LayerNorm(_NUM_FEATURES)
        self.feature_mlp = _Mlp(_NUM_FEATURES, width, width)
        self.slot_embedding = nn.Parameter(torch.empty(1, 1, block_size - 1, 1, width))
        self.rank_embedding = nn.Parameter(torch.empty(1, 1, 1, sizes.candidate_topk, width))
        self.relative_slot_bias = nn.Parameter(torch.empty(sizes.num_heads, 2 * block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.empty(sizes.num_heads))
        self.layers = nn.ModuleList(_Layer(sizes, norm_eps) for _ in range(sizes.num_layers))
        self.output_norm = nn.RMSNorm(width, norm_eps)
        self.anchor_norm = nn.RMSNorm(width, norm_eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.out_head = nn.Linear(width, sizes.factor_dim)
        self.in_head = nn.Linear(width, sizes.factor_dim)
        self.anchor_out_head = nn.Linear(width, sizes.factor_dim)

    def forward(self, candidates: Candidates) -> Factors:
        rows = self._embed(candidates).flatten(1, 2)
        bias = attention_bias(self.relative_slot_bias, self.same_slot_bias, self.sizes.candidate_topk)
        for layer in self.layers:
            rows = layer(rows, bias)
        rows = self.output_norm(rows)
        context = self.anchor_norm(self.context_proj(candidates.context_rows) * candidates.has_context[:, None])

        # W [x, c, x ⊙ c] = W_x x + W_c c + W_xc (x ⊙ c), without a copy of c for each candidate.
        weight_x, weight_c, weight_xc = self.factor_input_proj.weight.chunk(3, 1)
        per_block = F.linear(context, weight_c, self.factor_input_proj.bias)
        mixed = F.linear(rows, weight_x) + F.linear(rows * context[:, None], weight_xc) + per_block[:, None]
        states = F.silu(mixed).unflatten(1, candidates.log_probs.shape[1:])
        return Factors(states, self._unit(self.in_head(states)), self._unit(self.anchor_out_head(context)))

    def outgoing(self, states: Tensor) -> Tensor:
        """The first factor [..., F] of the scores after the candidates that have `states` [..., d]."""
        return self._unit(self.out_head(states))

    def scores(self, outgoing: Tensor, incoming: Tensor) -> Tensor:
        """[..., k] in fp32, from a predecessor's `outgoing` [..., F] and the candidates' `incoming` [..., k, F]."""
        return self.sizes.logit_scale * (incoming * outgoing[..., None, :]).sum(-1, dtype=torch.float32)

    def _embed(self, candidates: Candidates) -> Tensor:
        """The candidates' first states, [A, N, k, d]."""
        features = _rank_features(candidates.log_probs).to(candidates.hidden.dtype)
        per_slot = self.pass_hidden_proj(candidates.hidden)[:, :, None] + self.slot_embedding[0]
        per_candidate = self.token_proj(candidates.embedded) + self.feature_mlp(self.feature_norm(features))
        return per_candidate + per_slot + self.rank_embedding[0]

    def _unit(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1, eps=self.sizes.vector_eps)


def _rank_features(log_probs: Tensor) -> Tensor:
    """φ [..., k, 5] for `log_probs` [..., k], which descend."""
    num_candidates = log_probs.shape[-1]
    ranks = torch.arange(num_candidates, device=log_probs.device, dtype=log_probs.dtype).expand_as(log_probs)
    gaps = log_probs - log_probs[..., :1]
    is_best = (ranks == 0).to(log_probs.dtype)
    return torch.stack([log_probs, log_probs.exp(), gaps, ranks / max(1, num_candidates - 1), is_best], -1)


def attention_bias(relative: Tensor, same: Tensor, num_candidates: int) -> Tensor:
    """The bias [heads, N·k, N·k] from query to key, with candidates ordered by slot and then by rank.

    `relative` is [heads, 2N + 1] and `same` [heads]. From slot i to slot j it is relative[i - j + N] + same · [i = j].
    """
    num_drafts = relative.shape[1] // 2
    slots = torch.arange(num_drafts * num_candidates, device=relative.device) // num_candidates
    distances = slots[:, None] - slots
    columns = torch.arange(relative.shape[1], device=relative.device) - num_drafts
    table = relative + same[:, None] * (columns == 0)
    # A matmul with one-hot columns has a cheap gradient, where indexing would scatter thousands of terms to each entry.
    one_hot = (columns[:, None] == distances.flatten()).to(table.dtype)
    return (table @ one_hot).unflatten(1, distances.shape)
