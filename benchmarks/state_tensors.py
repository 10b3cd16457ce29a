"""Benchmarks of resident tensors."""

from functools import partial

import torch

from benchmarks.state_setup import BenchmarkContext, measure_median_latencies, print_comparison
from benchmarks.state_workloads import PipelineWorkload, prepare_matmul_chain, prepare_search
from tilewire import Pipeline, Ref


def time_search(context: BenchmarkContext) -> None:
    _time_workload(context, prepare_search(context.client, context.device))


def time_large_search(context: BenchmarkContext) -> None:
    _time_workload(context, prepare_search(context.client, context.device, 400_000))


def time_repeated_pipeline(context: BenchmarkContext) -> None:
    _time_workload(context, prepare_matmul_chain(context.client, context.device))


def time_name_lookup(context: BenchmarkContext, empty_context: BenchmarkContext) -> None:
    name_count = 10_000
    full_client, empty_client = context.client.in_space("lookup"), empty_context.client.in_space("lookup")
    empty_client.put_tensor("0", [1.0])
    for start in range(0, name_count, 50):
        steps = Pipeline()
        for index in range(start, start + 50):
            steps.copy(torch.ones(1), store_as=str(index))
        full_client.pipeline(steps)
    calls = {"full": partial(full_client.reduce, Ref("5000")), "empty": partial(empty_client.reduce, Ref("0"))}
    times = measure_median_latencies(calls, context.seconds / 2)
    title = f"Sum of a resident tensor among {name_count} names"
    print_comparison(title, times["full"], "an empty service", times["empty"])


def _time_workload(context: BenchmarkContext, workload: PipelineWorkload) -> None:
    calls = {"tilewire": partial(context.client.pipeline, workload.steps), **workload.baselines}
    workload.check_result()
    times = measure_median_latencies(calls, context.seconds)
    workload.check_result()
    baseline = min(workload.baselines, key=times.__getitem__)
    print_comparison(workload.title, times["tilewire"], baseline, times[baseline])
    for name in workload.tensor_names:
        context.client.delete_tensor(name)
