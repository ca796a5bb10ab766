"""DSpark and LiLiCorr, whose drafts depend on the draft before, against float64 formulas on their stored tensors."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from draftline.drafter.arch.correlator import CorrelatorSizes
from draftline.drafter.arch.dspark import DSpark
from draftline.drafter.arch.lilicorr import LiLiCorr
from draftline.drafter.blocks import make_blocks
from draftline.drafter.objective import LossOptions
from draftline.drafter.spec import AttentionPattern
from draftline.errors import InputError
from draftline.evaluate.decode import Proposer, Sampler, check_block_size
from draftline.evaluate.replay import replay
from draftline.formats import zlab
from draftline.target.hf.reader import Reader
from tests.drafter.variants import DSPARK, DSPARK_ON_DFLASH, lilicorr
from tests.helpers import CPU, error, make_batch, make_drafter, make_spec, make_step, make_tables
from tests.kernels.test_head import reference_losses

BATCH = make_batch((30, 7, 24), 64, 11)


def linear(weights, name, rows):
    return rows @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def rms_norm(weights, name, rows):
    return rows * (rows.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weights[f"{name}.weight"]


def mlp(weights, name, rows):
    return linear(weights, f"{name}.down_proj", F.silu(linear(weights, f"{name}.up_proj", rows)))


def lattice(drafter, embedding, hidden, logits, context_row):
    """LiLiCorr's candidates [drafts, k], and for each slot the scores [predecessors, k]."""
    weights, sizes = dict(drafter.lilicorr.named_parameters()), drafter.spec.architecture.sizes
    num_drafts, k = len(hidden), sizes.candidate_topk
    log_probs, tokens = logits.log_softmax(1).topk(k)
    ranks = torch.arange(k).double().expand(num_drafts, k)
    phi = torch.stack([log_probs, log_probs.exp(), log_probs - log_probs[:, :1], ranks / (k - 1), ranks == 0], 2)
    phi = F.layer_norm(phi, (5,), weights["feature_norm.weight"], weights["feature_norm.bias"], 1e-5)
    x = embedding[tokens]
    if sizes.hidden_size != drafter.spec.hidden_size:
        x = linear(weights, "token_proj", x)
    x = x + linear(weights, "pass_hidden_proj", hidden)[:, None] + mlp(weights, "feature_mlp", phi)
    x = (x + weights["slot_embedding"][0, 0] + weights["rank_embedding"][0, 0]).flatten(0, 1)

    slots = torch.arange(num_drafts).repeat_interleave(k)
    distances = slots[:, None] - slots[None]
    bias = weights["relative_slot_bias"][:, distances + drafter.spec.block_size - 1]
    bias = bias + weights["same_slot_bias"][:, None, None] * (distances == 0)
    for layer in (f"layers.{index}" for index in range(sizes.num_layers)):
        normed = rms_norm(weights, f"{layer}.attn_norm", x)
        qkv = normed @ weights[f"{layer}.attn.in_proj_weight"].T + weights[f"{layer}.attn.in_proj_bias"]
        heads = [part.view(len(x), sizes.num_heads, -1).transpose(0, 1) for part in qkv.chunk(3, 1)]
        attended = F.scaled_dot_product_attention(*heads, attn_mask=bias).transpose(0, 1).flatten(1)
        x = x + linear(weights, f"{layer}.attn.out_proj", attended)
        x = x + mlp(weights, f"{layer}.mlp", rms_norm(weights, f"{layer}.mlp_norm", x))
    x = rms_norm(weights, "output_norm", x)

    c = torch.zeros_like(x[:1])
    if len(context_row):
        c = rms_norm(weights, "anchor_norm", linear(weights, "context_proj", context_row))
    u = F.silu(linear(weights, "factor_input_proj", torch.cat([x, c.expand_as(x), x * c], 1))).view(num_drafts, k, -1)
    before = [linear(weights, "anchor_out_head", c), *linear(weights, "out_head", u[:-1])]
    after = linear(weights, "in_head", u)
    cosines = [F.cosine_similarity(w[:, None], v[None], 2) for w, v in zip(before, after, strict=True)]
    return tokens, [8 * cosine for cosine in cosines]


class Block:
    """One block in float64. `scores` are what a slot chooses by, after the tokens `path`, which start at the anchor."""

    def __init__(self, drafter, tables, features, anchor_token):
        proposer = Proposer(drafter, tables.embedding)
        proposer.extend(features)
        self.drafter = drafter
        self.hidden = proposer.block(anchor_token, 5)[5 - drafter.spec.num_drafts :]
        self.logits = self.hidden @ tables.head.T
        if isinstance(drafter.spec.architecture, LiLiCorr):
            context_row = drafter.hidden_norm(drafter.fc(features))[-1:]
            self.candidates, self.pairs = lattice(drafter, tables.embedding, self.hidden, self.logits, context_row)

    def scores(self, path):
        slot = len(path) - 1
        if isinstance(self.drafter.spec.architecture, DSpark):
            markov = self.drafter.markov_head
            return self.logits[slot] + markov.markov_w2.weight @ markov.markov_w1.weight[path[-1]]
        predecessor = self.candidates[slot - 1].tolist().index(path[-1]) if slot else 0
        scores = torch.full_like(self.logits[slot], -torch.inf)
        return scores.index_put((self.candidates[slot],), self.pairs[slot][predecessor])


def dspark_terms(block, tokens, labels, teacher):
    """The logits that the loss is on, and each slot's further terms."""
    logits = torch.stack([block.scores(tokens[: slot + 1]) for slot in range(len(labels))])
    previous = block.drafter.markov_head.markov_w1.weight[tokens[:-1]]
    read = torch.cat([block.hidden[: len(labels)], previous], 1).detach()
    confidence = block.drafter.confidence_head.proj(read)[:, 0].sigmoid()
    return logits, -torch.where(logits.argmax(1) == labels, confidence, 1 - confidence).log()


def lilicorr_terms(block, tokens, labels, teacher):
    terms = [0] * len(labels)
    for slot, label in enumerate(labels):
        if label in block.candidates[slot]:
            choice = block.scores(tokens[: slot + 1]).softmax(0)
            penalty = (choice * (teacher[slot, label] - teacher[slot]).relu()).sum()
            terms[slot] = -0.25 * choice[label].log() + 0.25 * penalty
        if tokens[slot + 1] not in block.candidates[slot]:
            break
    return block.logits[: len(labels)], terms


def obvious(spec, batch, options, features):
    drafter, tables = make_drafter(spec).double(), make_tables(spec, torch.float64)
    features, last = features.double().tensor_split([spec.feature_size], 1)
    lengths = (make_blocks(batch, len(batch.anchors), spec.num_drafts, tables.embedding).weights > 0).sum(1)
    terms_of = dspark_terms if isinstance(spec.architecture, DSpark) else lilicorr_terms
    total = 0
    for anchor, length in zip(batch.anchors, lengths.tolist(), strict=True):
        tokens = batch.tokens[anchor : anchor + length + 1].tolist()
        block = Block(drafter, tables, features[anchor - batch.positions[anchor] : anchor], tokens[0])
        teacher = tables.final_norm(last[anchor : anchor + length]) @ tables.head.T if last.numel() else None
        labels = teacher.argmax(1) if options.labels == "argmax" else torch.tensor(tokens[1:])
        logits, terms = terms_of(block, tokens, labels, teacher)
        losses = reference_losses(options.loss, logits, teacher, labels)
        label_probs = logits.softmax(1)[range(length), labels].tolist()
        for slot in range(length):
            weight = math.exp(-slot / (4 * ((spec.num_drafts + 1) / 8) ** 0.8))
            if options.slot_weights == "dpace":
                weight = sum(math.prod(0.5 + 0.5 * q for q in label_probs[: end + 1]) for end in range(slot, length))
            total = total + weight * (losses[slot] + terms[slot])
    total.backward()
    return total.item(), {name: parameter.grad for name, parameter in drafter.named_parameters()}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        (DSPARK, LossOptions("ce", "dpace", "recorded")),
        (DSPARK, LossOptions("lk", "decay", "recorded")),
        (DSPARK_ON_DFLASH, LossOptions("ce", "decay", "argmax")),
        (lilicorr(16), LossOptions("ce", "dpace", "recorded")),
        (lilicorr(16, width=64), LossOptions("kl", "decay", "argmax")),
    ],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loss_and_gradients(architecture, options, kind):
    """Two thirds of the vocabulary are LiLiCorr's candidates, and each document's first anchor has no context."""
    spec = make_spec(architecture=architecture, vocab_size=24, mask_token=23)
    supervised, anchors = np.arange(64) < 61, np.union1d([0, 30, 37], BATCH.anchors[::2])
    batch = replace(BATCH, tokens=BATCH.tokens % 24, supervised=supervised, anchors=anchors)
    step, gradients = make_step(spec, torch.device(kind), loss=options)
    step.run(batch)
    loss, wanted = obvious(spec, batch, options, step.features.cpu())
    assert step.totals[0].item() == pytest.approx(loss, rel=1e-4)
    assert max(error(gradients[name].cpu(), wanted[name]) for name in wanted) < 2e-4


@torch.no_grad()
def propose(drafter, features, anchor_token, sampler, size=5):
    tables = make_tables(drafter.spec)
    proposer = Proposer(drafter, tables.embedding)
    for piece in features.split(4):
        proposer.extend(piece)
    return proposer.propose(anchor_token, size, tables.head, sampler)


def make_dependent_drafter(architecture):
    """A drafter whose choices are far from the backbone's own."""
    drafter = make_drafter(make_spec(architecture=architecture))
    for name, parameter in drafter.named_parameters():
        if name.endswith("markov_w1.weight"):
            parameter.data *= 4
        elif name.startswith("lilicorr.") and parameter.ndim != 2 and "norm" not in name:
            parameter.data -= 1
    return drafter


@pytest.mark.parametrize("architecture", [DSPARK, DSPARK_ON_DFLASH, lilicorr(4)])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_an_export_drafts_by_the_formula(tmp_path, architecture, temperature):
    """Verification by sampling is exact only if a draft comes with the very scores that it was drawn from."""
    drafter = make_dependent_drafter(architecture)
    zlab.export(drafter, tmp_path / "drafter")
    loaded = zlab.load(str(tmp_path / "drafter"), CPU, torch.float32)
    assert loaded.spec == drafter.spec
    features, tables = torch.randn(13, 128), make_tables(drafter.spec, torch.float64)
    sampler = Sampler(temperature, torch.Generator().manual_seed(0))
    num_not_best = 0
    for anchor_token in range(4):
        drafts = propose(loaded, features, anchor_token, sampler)
        block, path = Block(drafter.double(), tables, features.double(), anchor_token), [anchor_token, *drafts.tokens]
        wanted = torch.stack([block.scores(path[:end]) for end in range(1, len(path))]).detach()
        torch.testing.assert_close(drafts.logits.double(), wanted, atol=1e-3, rtol=0)
        assert len(drafts.tokens) == drafter.spec.num_drafts and drafts.tokens != block.logits.argmax(1).tolist()
        num_not_best += drafts.tokens != wanted.argmax(1).tolist()
    assert bool(num_not_best) == bool(temperature)


@pytest.mark.parametrize("architecture", [DSPARK, DSPARK_ON_DFLASH, lilicorr(4)])
def test_training_accepts_the_drafts_of_the_decoder_and_no_others(architecture):
    drafter = make_dependent_drafter(architecture)
    step, _ = make_step(drafter.spec)
    step.drafter.load_state_dict(drafter.state_dict())
    anchor = 45  # in the third document, which starts at 37
    drafts = propose(drafter, step.features[37:anchor, :128], int(BATCH.tokens[anchor]), Sampler())
    for num_right in range(len(drafts.tokens) + 1):
        batch = replace(BATCH, tokens=BATCH.tokens.copy(), anchors=np.array([anchor]))
        batch.tokens[anchor + 1 : anchor + 1 + len(drafts.tokens)] = drafts.tokens
        if num_right < len(drafts.tokens):
            batch.tokens[anchor + 1 + num_right] = drafts.logits[num_right].topk(2).indices[1]
        assert step.validate(batch).tolist() == [num_right]


@pytest.mark.parametrize("architecture", [DSPARK, lilicorr(4)])
@torch.no_grad()
def test_replaying_an_answer_accepts_the_drafts_of_the_decoder(architecture, target):
    model, drafter = AutoModelForCausalLM.from_pretrained(target), make_dependent_drafter(architecture)
    for prompt in torch.randint(256, (6, 9)).tolist():
        proposer = Proposer(drafter, model.get_input_embeddings().weight)
        proposer.extend(Reader(model, drafter.spec.taps).read(prompt, 1)[1])
        drafts = proposer.propose(7, 4, model.get_output_embeddings().weight, Sampler()).tokens
        assert replay(model, drafter, prompt, [7, *drafts, 0], len(drafts)).rounds == [len(drafts) + 1]


def test_lilicorr_computes_whole_blocks_only():
    drafter, features = make_dependent_drafter(lilicorr(4)), torch.randn(13, 128)
    whole, short = (propose(drafter, features, 7, Sampler(), size) for size in (5, 3))
    assert short.tokens == whole.tokens[:2] and torch.equal(short.logits, whole.logits[:2])
    check_block_size(make_spec(architecture=DSPARK), 6)
    with pytest.raises(InputError, match="made for blocks of 5"):
        check_block_size(drafter.spec, 6)


@pytest.mark.parametrize(
    ("hidden_size", "num_layers", "rank", "sizes"),
    [
        (5120, 5, 256, CorrelatorSizes()),
        (576, 5, 192, CorrelatorSizes(8, 192, 2, 4, factor_dim=192)),
        (64, 1, 64, CorrelatorSizes(4, 64, 1, 4, factor_dim=64)),
    ],
)
def test_sizes_follow_the_backbone(hidden_size, num_layers, rank, sizes):
    spec = make_spec(hidden_size=hidden_size, patterns=(AttentionPattern(None, True),) * num_layers)
    assert DSpark.for_backbone(spec) == DSpark(rank, sample_from_anchor=True)
    assert LiLiCorr.for_backbone(spec) == LiLiCorr(sizes, 2, 16)


@pytest.mark.parametrize(("architecture", "from_anchor"), [(DSPARK, True), (DSPARK_ON_DFLASH, False)])
def test_dsparks_config_has_what_each_engine_looks_for(architecture, from_anchor):
    config = zlab.to_config(make_spec(architecture=architecture))
    assert (config["architectures"], config["markov_rank"]) == (["Qwen3DSparkModel"], 12)
    assert (config["sample_from_anchor"], config["dspark_bonus_anchor"]) == (from_anchor, not from_anchor)
    assert config["markov_head_type"] == "vanilla"
    assert config["enable_confidence_head"] is config["confidence_head_with_markov"] is True


@pytest.mark.parametrize(
    ("key", "value"),
    [("markov_head_type", "gated"), ("confidence_head_with_markov", False), ("dspark_bonus_anchor", True)],
)
def test_a_dspark_drafter_that_would_be_misread_is_refused(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(zlab.to_config(make_spec(architecture=DSPARK)) | {key: value}))
    with pytest.raises(InputError, match=f"{key} = {value}"):
        zlab.read_spec(str(tmp_path))
