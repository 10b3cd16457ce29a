"""Finds which of each tuning entry's candidates is fastest on this GPU."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import geometric_mean

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance
from tilewire_kernels.bench.runner import measure_cases
from tilewire_kernels.errors import DeviceError
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.tuned import TuningTable
from tilewire_kernels.pack.variant_registry import list_variants
from tilewire_kernels.planning.planner import Plan
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.runtime.gpu import GpuBackend
from tilewire_kernels.runtime.linker import LaunchSequence

MIN_SPEEDUP = 1.02
"""A smaller speedup may be noise, and the default configs are better tested."""
_DEFAULT = "default"


@dataclass(eq=False)
class Trial:
    """One candidate config for one tuning entry."""

    entry: str
    config: Mapping[str, int]
    speedups: list[float] = field(default_factory=list)
    """The speedup over the default config, for each case whose launches the candidate changes."""
    rejection_reason: str = ""

    @property
    def mean_speedup(self) -> float:
        return geometric_mean(self.speedups or [1])

    @property
    def table(self) -> TuningTable:
        return {self.entry: self.config}


class Tuner:
    def __init__(
        self, backend: GpuBackend, pack: Pack, log_progress: Callable[[str], None] = lambda line: None
    ) -> None:
        """`backend` must have the default tuning and load its kernels from `pack`."""
        self._backend = backend
        self._pack = pack
        self._log_progress = log_progress

    def time_trials(self, trials: Sequence[Trial], cases: Iterable[BenchmarkCase]) -> None:
        """Time each trial against the default config, on the cases whose launches it changes."""
        variants_by_case = {
            case: variants_by_trial
            for case in cases
            if (variants_by_trial := self._collect_variants(case.prepare(), trials))
        }
        self._compile_variants(
            variant
            for variants_by_trial in variants_by_case.values()
            for variants in variants_by_trial.values()
            for variant in variants
        )
        for variants_by_trial in variants_by_case.values():
            for trial in (trial for trial, variants in variants_by_trial.items() if self._pack.find_missing(variants)):
                trial.rejection_reason = "does not compile or does not fit"
        for case, variants_by_trial in variants_by_case.items():
            if valid_trials := [trial for trial in variants_by_trial if not trial.rejection_reason]:
                self._log_progress(f"Timing {len(valid_trials)} candidates on {case.group} {case.name}")
                self._benchmark_trials(case, valid_trials)

    def select_configs(
        self, trials: Sequence[Trial], checks: Sequence[BenchmarkCase], existing_table: TuningTable
    ) -> TuningTable:
        """Return `existing_table` plus each entry's fastest trial whose variants compile and pass `checks`."""
        table, defaults = dict(existing_table), set(list_variants(self._backend.target))
        # Rank by the product of the speedups, so that a candidate that helps many cases beats one that helps few.
        for trial in sorted(trials, key=lambda trial: trial.mean_speedup ** len(trial.speedups), reverse=True):
            if trial.rejection_reason or trial.mean_speedup < MIN_SPEEDUP or trial.entry in table:
                continue
            backend = self._make_backend({**table, **trial.table})
            added = [variant for variant in list_variants(backend.target) if variant not in defaults]
            self._compile_variants(added)
            if self._pack.find_missing(added):
                trial.rejection_reason = "does not compile or does not fit for other inputs"
            elif failed := self._find_failed_check(trial, backend, checks):
                trial.rejection_reason = f"wrong on {failed.group} {failed.name}"
            else:
                table |= trial.table
        return table

    def _collect_variants(self, instance: BenchmarkInstance, trials: Sequence[Trial]) -> dict[Trial, list[Variant]]:
        """Return the variants that `instance` needs under each trial that changes its launches."""
        if instance.host_bound:
            return {}
        defaults = self._record_plans(instance, {})
        planned = {trial: self._record_plans(instance, trial.table) for trial in trials}
        return {
            trial: [launch.variant for plan in (*defaults, *plans) for launch in plan.launches]
            for trial, plans in planned.items()
            if plans != defaults
        }

    def _record_plans(self, instance: BenchmarkInstance, table: TuningTable) -> list[Plan]:
        """Return the plans that `instance` would run under `table`, without compiling or launching."""
        plans = []

        def record_plan(plan: Plan) -> LaunchSequence:
            plans.append(plan)
            return lambda *stream_and_addresses: None

        backend = GpuBackend(self._backend.target.with_tuning(table), self._backend.device, record_plan, lambda: 0)
        instance.run_tilewire(Dispatcher(backend))
        return plans

    def _benchmark_trials(self, case: BenchmarkCase, trials: Sequence[Trial]) -> None:
        tables: dict[str, TuningTable] = {
            _DEFAULT: {},
            **{str(index): trial.table for index, trial in enumerate(trials)},
        }
        dispatchers = {name: Dispatcher(self._make_backend(table)) for name, table in tables.items()}
        (measurement,) = measure_cases([case], dispatchers, baselines=False)
        if not measurement.errors[_DEFAULT] <= measurement.tolerance:
            raise DeviceError(f"{case.group} {case.name} is wrong with the default tuning; run `tilewire check`")
        for index, trial in enumerate(trials):
            trial.speedups.append(measurement.seconds[_DEFAULT] / measurement.seconds[str(index)])
            if not measurement.errors[str(index)] <= measurement.tolerance:
                trial.rejection_reason = f"wrong on {case.group} {case.name}"

    def _find_failed_check(
        self, trial: Trial, backend: GpuBackend, checks: Sequence[BenchmarkCase]
    ) -> BenchmarkCase | None:
        """Return the first check that fails. The checks have partial tiles, which the benchmarks' sizes lack."""
        for case in checks:
            instance = case.prepare()
            is_affected = self._collect_variants(instance, [trial])
            if is_affected and not instance.error(instance.run_tilewire(Dispatcher(backend))) <= instance.tolerance:
                return case
        return None

    def _make_backend(self, table: TuningTable) -> GpuBackend:
        return self._backend.with_target(self._backend.target.with_tuning(table))

    def _compile_variants(self, variants: Iterable[Variant]) -> None:
        """A variant that fails to compile stays missing from the pack."""
        if missing := self._pack.find_missing(variants):
            self._log_progress(f"Compiling {len(missing)} kernels")
            with suppress(DeviceError):
                self._pack.build(missing)
