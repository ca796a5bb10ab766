"""`eval --engine vllm`: measure drafters in the engine, against no drafter and against the free ways to draft."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from draftline.config import EvalConfig
from draftline.data.read.conversations import Conversation
from draftline.drafter.spec import DrafterSpec
from draftline.engine import speculation as methods
from draftline.engine.families import VLLM, drafting_engines, needs_newer_vllm
from draftline.engine.speculation import MTP, NO_SPECULATION, Speculation
from draftline.engine.vllm_process import INSTALL_ADVICE, EngineFailed, find_vllm
from draftline.errors import InputError
from draftline.evaluate.decode import Answer, check_block_size
from draftline.evaluate.figures import ByContext, acceptance_by_context, acceptance_length
from draftline.evaluate.load import Load, Measurement, Pass
from draftline.evaluate.local import Score, check_drafter, tokenise_prompt
from draftline.evaluate.replay import Replayer
from draftline.evaluate.result import EngineComparison, Evaluation, Trial
from draftline.evaluate.served import Served
from draftline.evaluate.servers import Servers
from draftline.evaluate.speeds import choose_best, compare_speed, promising_lengths
from draftline.formats.reader import name_for_vllm, read_spec
from draftline.system.progress import log
from draftline.target.serving import describe_served_model, fetch_adapter
from draftline.target.source import Source

_ACCEPTANCE_TOLERANCE = 0.03


class _Result(NamedTuple):
    """A server that was measured."""

    trial: Trial
    measurement: Measurement
    replayed: list[Answer]  # for the replies of its widest pass; empty if they were not teacher-forced


def compare_in_vllm(config: EvalConfig, conversations: list[Conversation], make_logs: Callable[[], Path]) -> Evaluation:
    """Measure every server in turn. `make_logs` gives the folder for their logs, once the input has been checked."""
    comparison = _Comparison(config, conversations)
    evaluation = comparison.run(make_logs())
    del comparison  # it holds the target, and the caller may want the GPU for a server next
    torch.cuda.empty_cache()
    return evaluation


class _Comparison:
    """One evaluation. Making it refuses all that can be refused before a server starts."""

    def __init__(self, config: EvalConfig, conversations: list[Conversation]) -> None:
        executable = find_vllm(config.vllm)
        if executable is None:
            raise InputError(f"--engine vllm needs vLLM, which was not found. {INSTALL_ADVICE}")
        source = Source.open(config)
        source.chat.with_options(config.template_variables())  # refuses a misspelt one
        self.specs: dict[str, DrafterSpec] = {}
        for name in config.drafter or ():
            check_drafter(name, source, config)
            name_for_vllm(name)  # refuses a GGUF file
            self.specs[name] = read_spec(name)
        prompts = [tokenise_prompt(source, row, number, config) for number, row in enumerate(conversations, 1)]
        _check_servable(executable, config, source, self.specs)

        self.config = config
        self.sources = [row.source for row in conversations]
        fetch_adapter(source)
        self.model = describe_served_model(source)
        self.requested = _requested_speculations(config, self.specs)
        max_drafts = max(speculation.num_drafts for speculation in self.requested)
        self.servers = Servers(executable, config, self.model, max_drafts)
        self.load = Load(config, prompts, source.stop_tokens, self.model.request_name)
        self.replayer = Replayer(source, self.model, config, prompts)
        self.results: list[_Result] = []
        self.warnings: list[str] = []

    def run(self, logs: Path) -> Evaluation:
        self._measure(NO_SPECULATION, logs)
        baseline = self.results[0]
        if not baseline.measurement.widest_pass.num_decoded:
            raise InputError(
                f"{self.config.target} ended every answer at once. Give prompts that it answers at length."
            )
        for speculation in self.requested:
            self._measure(speculation, logs)
        for speculation in self._optional_speculations():
            try:
                self._measure(speculation, logs)
            except EngineFailed as failure:
                self._warn(f"Left out {speculation.label}. {failure}")
        self._check_acceptance()
        return self._evaluation(logs)

    def _optional_speculations(self) -> list[Speculation]:
        """Shorter drafts where they promise a gain, and the ways to draft that need no training."""
        baseline, *requested = self.results
        optional = []
        for speculation, result in zip(self.requested, requested, strict=True):
            patterns = self.specs[str(speculation.drafter)].patterns
            is_causal = all(pattern.causal for pattern in patterns)  # only then is a shorter block a trained one
            if is_causal and not self.config.block_size:
                for length in promising_lengths(result.trial, baseline.trial):
                    optional.append(speculation._replace(num_drafts=length))
        optional.append(methods.gpu_ngram(baseline.measurement.version))
        if self.model.has_mtp_head:
            optional.append(MTP)
        return optional

    def _measure(self, speculation: Speculation, logs: Path) -> None:
        measurement = self.servers.measure(speculation, self.load, logs)
        baseline = measurement
        if self.results:
            baseline = self.results[0].measurement
        pairs = zip(measurement.passes, baseline.passes, strict=True)
        speeds = [compare_speed(own, plain, is_greedy=not self.config.temperature) for own, plain in pairs]
        acceptance = _count_acceptance(measurement.widest_pass, speculation)
        trial = Trial(
            method=speculation.method,
            drafter=speculation.drafter,
            num_drafts=speculation.num_drafts,
            speeds=speeds,
            acceptance_length=acceptance.delivered,
            engine_acceptance_length=acceptance.logged,
            teacher_forced_acceptance_length=None,
            by_slot=acceptance.by_slot,
            command=self.servers.command(speculation),
        )
        self.results.append(_Result(trial, measurement, []))
        rates = [f"{speed.tokens_per_second:,.0f} at concurrency {speed.concurrency}" for speed in speeds]
        log.info(f"Tokens/s with {speculation.label}: {', '.join(rates)}.")

    def _check_acceptance(self) -> None:
        """Teacher-force each drafter over its server's answers, now that the GPUs are free, and warn of a gap."""
        for index, result in enumerate(self.results):
            trial = result.trial
            if trial.drafter is None:
                continue
            try:
                answers = self.replayer.run(trial.drafter, trial.num_drafts, result.measurement.widest_pass.replies)
            except (InputError, RuntimeError) as error:  # the servers' figures are worth more than this check
                self._warn(f"The acceptance length of {trial.label} was not compared with ours: {error}")
                continue
            ours = acceptance_length(answers)
            served = trial.acceptance_length
            trial = replace(trial, teacher_forced_acceptance_length=ours)
            self.results[index] = _Result(trial, result.measurement, answers)
            if ours and served and abs(served / ours - 1) > _ACCEPTANCE_TOLERANCE:
                self._warn(
                    f"vLLM's acceptance length with {trial.label} is {served:.3f}, and ours on the same answers is "
                    f"{ours:.3f}. It may compute this drafter differently, or --engine-args may change the target."
                )

    def _warn(self, warning: str) -> None:
        log.warning(warning)
        self.warnings.append(warning)

    def _evaluation(self, logs: Path) -> Evaluation:
        """The single figures are those of the first drafter, at the first concurrency."""
        trials = [result.trial for result in self.results]
        scores = [self._score(result) for result in self.results if result.trial.drafter]
        engine = EngineComparison(
            version=self.results[0].measurement.version,
            device=self.servers.device.name,
            tensor_parallel=self.servers.tensor_parallel,
            max_new_tokens=self.config.max_new_tokens,
            temperature=self.config.temperature,
            trials=trials,
            best=choose_best(trials),
            warnings=self.warnings,
            logs=str(logs),
        )
        return Evaluation(
            acceptance_length=trials[1].acceptance_length,
            speedup=scores[0].speedup,
            speedup_measured="served",
            lossless=scores[0].lossless,
            by_slot=scores[0].by_slot,
            by_source=scores[0].by_source,
            by_context=scores[0].by_context,
            prompts=len(self.sources),
            drafters=scores,
            served=_as_served(trials[1], trials[0]),
            engine=engine,
        )

    def _score(self, result: _Result) -> Score:
        """A drafter's trial in the form of an in-process one. The figures by source and context are ours."""
        trial = result.trial
        assert trial.drafter
        widest = result.measurement.widest_pass
        answers_by_source: dict[str, list[Answer]] = {}
        for reply, answer in zip(widest.replies, result.replayed, strict=False):
            if (source := self.sources[reply.prompt_index]) is not None:
                answers_by_source.setdefault(source, []).append(answer)
        lossless = None
        if not self.config.temperature:
            lossless = all(speed.same_text == 1 for speed in trial.speeds)
        return Score(
            drafter=trial.drafter,
            block_size=self.specs[trial.drafter].architecture.first_draft_slot + trial.num_drafts,
            acceptance_length=trial.acceptance_length or 1.0,
            by_slot=trial.by_slot,
            by_source={source: acceptance_length(answers) for source, answers in answers_by_source.items()},
            speedup=trial.speeds[0].speedup,
            lossless=lossless,
            tokens=widest.num_decoded,
            rounds=int(widest.counters.num_verified),
            precision=self.replayer.precision,
            by_context=self._by_context(result),
        )

    def _by_context(self, result: _Result) -> ByContext:
        """Each prompt counts once. A pass may repeat prompts, which would make the intervals too narrow."""
        answers: dict[int, Answer] = {}
        for reply, answer in zip(result.measurement.widest_pass.replies, result.replayed, strict=False):
            answers.setdefault(reply.prompt_index, answer)
        prompt_lengths = [len(self.replayer.prompts[index]) for index in answers]
        return acceptance_by_context(list(answers.values()), prompt_lengths)


def _check_servable(executable: Path, config: EvalConfig, source: Source, specs: dict[str, DrafterSpec]) -> None:
    """Refuse what vLLM would refuse only after a minute, or what would spoil the comparison."""
    flags = [argument.partition("=")[0].replace("_", "-") for argument in config.engine_arguments()]
    for flag in flags:
        if flag.startswith(("--spec-", "--speculative-config", "-sc", "--disable-log-stats")):
            raise InputError(f"--engine-args has {flag}, but `eval` sets how vLLM drafts and counts. Leave it out.")

    model_type = source.config.model_type
    uses_own_implementation = "--model-impl" not in flags
    if uses_own_implementation and VLLM not in drafting_engines(model_type):
        raise InputError(f"vLLM cannot draft for a {model_type} target. Use --engine builtin.")

    too_new = []
    if uses_own_implementation and needs_newer_vllm(model_type):
        too_new.append(f"a drafter for a {model_type} target")
    for name, spec in specs.items():
        if not methods.is_in_oldest_vllm(spec.architecture.name):
            too_new.append(f"the {spec.architecture.title} drafter {name}")
    if too_new:
        version = methods.ask_version(executable)
        if methods.parse_version(version) <= methods.OLDEST_VLLM:
            raise InputError(f"vLLM {version} cannot serve {too_new[0]}. Upgrade vLLM, or use --engine builtin.")


def _requested_speculations(config: EvalConfig, specs: dict[str, DrafterSpec]) -> list[Speculation]:
    """Each drafter at each of --block-size, or at its own."""
    requested = []
    for name, spec in specs.items():
        for block_size in dict.fromkeys(config.block_size or [spec.block_size]):
            check_block_size(spec, block_size)
            num_drafts = block_size - spec.architecture.first_draft_slot
            requested.append(methods.with_drafter(name, spec.architecture.name, num_drafts))
    return requested


class _Acceptance(NamedTuple):
    """A server's acceptance; `Trial` has the definitions."""

    delivered: float | None
    logged: float | None
    by_slot: list[float]


def _count_acceptance(measured: Pass, speculation: Speculation) -> _Acceptance:
    counters = measured.counters
    if not counters.num_verified:
        return _Acceptance(None, None, [])
    num_steps = counters.num_verified
    if speculation.is_ngram:  # it has no draft in many steps, and leaving those out would flatter it
        num_steps = max(num_steps, counters.num_steps)
    positions = range(speculation.num_drafts)
    by_slot = [counters.accepted_by_position[position] / counters.num_verified for position in positions]
    return _Acceptance(measured.num_decoded / num_steps, 1 + sum(by_slot), by_slot)


def _as_served(trial: Trial, baseline: Trial) -> list[Served]:
    """A trial in the form of --server against --baseline-server."""
    return [
        Served(
            concurrency=speed.concurrency,
            requests=speed.requests,
            tokens_per_second=speed.tokens_per_second,
            baseline_tokens_per_second=plain.tokens_per_second,
            speedup=speed.speedup,
            same_text=speed.same_text,
        )
        for speed, plain in zip(trial.speeds, baseline.speeds, strict=True)
    ]
