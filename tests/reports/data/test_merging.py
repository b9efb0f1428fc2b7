from curiobench.reports.data import merging, storage
from curiobench.reports.data.records import Run, StackRecord


def test_best_run_selection_ignores_returns(builder, tmp_path):
    cell = builder.add_cell("A")
    ranked_runs = [
        (2, Run(seed=0, status="finished", steps=9, final_return=0)),
        (3, Run(seed=0, status="finished", steps=10, final_return=100)),
        (4, Run(seed=0, status="interrupted", steps=5)),
        (1, Run(seed=0, status="failed", steps=4)),
    ]
    paths = [tmp_path / f"{index}.json" for index in range(len(ranked_runs))]
    for path, (updated_time, run) in zip(paths, ranked_runs, strict=True):
        storage.write_record(path, StackRecord(cell=cell, runs=[run], command="", updated=updated_time))
    for index, path in enumerate(paths):
        assert merging.read_best_runs(paths[index:][::-1])[0][0] == path
