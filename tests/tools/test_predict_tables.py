"""Tests `batchyard predict` on tables, with `--output` and `--resume`, against a real `batchyard serve`."""

import contextlib
import csv
import json
import re
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from batchyard.engines.onnx.dispatch import is_bfloat16_fast
from batchyard.system.hardware import has_int8_dot_product
from batchyard.tools.client import ApiClient
from tests.checkpoints import tiny_encoder
from tests.files.helpers import CHURNED, PEOPLE, X, churn_pipeline, save_skops
from tests.stacks import BATCHYARD, model_pool, probe, resource, save, serving
from tests.tools.test_tables import CLEAN, REVIEWS, VARIANTS

WEIGHTS = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def churn():
    return churn_pipeline().fit(PEOPLE, CHURNED)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, churn):
    folder = tmp_path_factory.mktemp("tables")
    files = [
        save_skops(LinearRegression().fit(X, X @ WEIGHTS), folder / "linear.skops"),
        save_skops(churn, folder / "churn.skops"),
    ]
    models = [resource(each.stem, source=f"file://{each}", pool="shared") for each in files]
    labels = tiny_encoder(folder / "labels", "BertForSequenceClassification")
    models.append(resource("labels", source=f"file://{labels}", engine="torch", pool="shared"))
    models.append(resource("half", source=f"file://{labels}", precision="float16", pool="shared"))
    models += [probe(pool="shared"), probe("narrow", pool="shared", maxQueued=3)]
    with serving(save(folder / "models.yaml", model_pool(), *models), preload_torch=True) as stack:
        yield stack


@pytest.fixture(autouse=True)
def _address(stack, tmp_path, monkeypatch, _plain_environment):
    monkeypatch.setenv("BATCHYARD_URL", str(stack.base_url))
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).write_bytes(text.encode())
    return name


def lines(text):
    return list(map(json.loads, text.splitlines()))


def table(name, separator=","):
    with Path(name).open(newline="") as file:
        return list(csv.reader(file, delimiter=separator))


def near(labels):
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in labels]


def test_each_variant_of_a_table_gets_the_answers_of_its_texts(batchyard, stack):
    expected = list(map(near, stack.answer(REVIEWS, "labels")))
    for variant, text in VARIANTS.items():
        code, out, stderr = batchyard("predict", "labels", write("t.csv", text))
        assert (code, [each["answer"] for each in lines(out)]) == (0, expected), variant
        assert ("empty rows get no line" in stderr) == (variant in ("empty rows", "doubled returns")), variant


def test_an_ambiguous_column_is_a_mistake_in_the_command(batchyard):
    code, out, stderr = batchyard("predict", "labels", write("t.csv", "title,body\na,b\n"))
    assert (code, out, "'title', 'body'" in stderr) == (2, "", True)


def test_json_rows_keep_their_other_columns_to_the_digit(batchyard):
    first = '{"id":123456789012345678901234567890,"text":"a","price":1.10,"answer":"gold"'
    rows = write("t.jsonl", first + '}\n{"text":"a"}\n{"text":""}\n')
    code, out, _ = batchyard("predict", "labels", rows, "--parameters", '{"top_k": 1.0}')
    assert (code, out.startswith(first + ',"model_answer":[{"label"')) == (0, True)
    assert [len(each["model_answer"] or []) for each in lines(out)] == [1, 1, 0]


def test_a_later_rows_own_answer_is_not_confused_with_the_models(batchyard):
    rows = write("t.jsonl", '{"text": "a"}\n{"text": "a", "answer": "gold"}\n')
    assert "its result is in 'model_answer'" in batchyard("predict", "labels", rows)[2]
    assert batchyard("predict", "labels", rows, "--output", "out.jsonl")[0] == 0
    written = lines(Path("out.jsonl").read_text())
    assert [(row.get("answer"), len(row["model_answer"])) for row in written] == [(None, 2), ("gold", 2)]


def test_plain_inputs_get_their_lone_answers_in_lists_too_and_blank_lines_keep_their_place(batchyard, stack):
    texts = write("t.txt", "a cat\n\n" * 20 + "a dog " * 50)
    code, out, stderr = batchyard("predict", "labels", texts, "--read-as", "lines", "--concurrency", 1)
    assert (code, lines(out)[:-1]) == (0, [[near(stack.answer("a cat", "labels")[0])], None] * 20)
    assert re.findall(r":(\d+): it was cut", stderr) == ["41"]
    pair = {"text": "a", "text_pair": "cat"}
    out = batchyard("predict", "labels", write("t.jsonl", f"{json.dumps(pair)}\n" * 20), "--concurrency", 1)[
        1
    ]
    assert lines(out) == [[near(stack.answer(pair, "labels")[0])]] * 20


def test_a_table_from_pandas_gets_its_estimators_predictions(batchyard, churn):
    PEOPLE.assign(note="x").to_csv("t.csv")
    assert batchyard("predict", "churn", "t.csv", "--output", "out.csv")[:2] == (0, "")
    assert pd.read_csv("out.csv")["answer"].tolist() == churn.predict(PEOPLE.fillna(float("nan"))).tolist()
    assert [row[:5] for row in table("out.csv")] == table("t.csv")


def test_rows_travel_in_lists_and_a_bad_one_fails_alone(batchyard, monkeypatch):
    sent, predict = [], ApiClient.predict
    monkeypatch.setattr(ApiClient, "predict", lambda *given: sent.append(1) or predict(*given))
    monkeypatch.setattr("batchyard.tools.predict_requests.LIST_SECONDS", 600)
    cells = ["oops" if n in (300, 301, 450) else n for n in range(500)]
    rows = write("t.csv", "a,b,c,d\n" + "".join(f"{each},0,0,0\n" for each in cells))
    code, out, stderr = batchyard("predict", "linear", rows, "--concurrency", 1)
    assert (code, ["oops" if "error" in row else round(row["answer"]) for row in lines(out)]) == (1, cells)
    assert "t.csv:302: the column 0 must be a number" in stderr and len(sent) < 50


def test_low_priority_reaches_the_server_and_a_small_queue_loses_nothing(batchyard, monkeypatch):
    priorities, predict = set(), ApiClient.predict

    def record(client, *others):
        priorities.add(client._session.headers["Batchyard-Priority"])
        return predict(client, *others)

    monkeypatch.setattr(ApiClient, "predict", record)
    rows = write("t.csv", "text\n" + "".join(f"t{n}\n" for n in range(30)))
    code, out, _ = batchyard("predict", "narrow", rows, "--priority", "low", "--concurrency", 1)
    assert (code, [row["answer"]["say"] for row in lines(out)]) == (0, [f"t{n}" for n in range(30)])
    assert priorities == {"low"}


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(batchyard):
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1+1", "\uff1d1+1"]
    others = ["-2.5", "007", "a;=1+1"]
    cells = formulas + others
    write("t.csv", "=Q#1,a,b,c,d,=Q#2\n" + "".join(f'"{cell}",-1,0,0,0,x\n' for cell in cells))
    assert batchyard("predict", "linear", "t.csv", "--column", "a,b,c,d", "--output", "out.tsv")[0] == 0
    header, *written = table("out.tsv", "\t")
    assert header == ["'=Q#1", *"abcd", "'=Q#2", "answer", "error", "code", "checksum"]
    assert [row[0] for row in written] == [f"'{cell}" for cell in formulas] + others
    assert '"a;=1+1"' in Path("out.tsv").read_text(), "LibreOffice also splits at semicolons"
    assert [float(row[6]) for row in written] == pytest.approx([-1] * len(cells))


def test_a_csv_has_every_column_of_any_json_row_and_the_best_label(batchyard):
    rows = write("t.jsonl", '{"text": "a"}\n{"text": "a", "label": "=x", "tags": [1]}\n')
    assert batchyard("predict", "labels", rows, "--output", "out.csv")[0] == 0
    header, _, last = table("out.csv")
    row = dict(zip(header, last, strict=True))
    best = json.loads(row["answer"])[0]
    assert (row["label"], row["tags"]) == ("'=x", "[1]")
    assert (row["model_label"], float(row["score"])) == (best["label"], best["score"])


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_run_goes_on_from_wherever_its_output_was_cut(batchyard, output):
    rows = write("t.csv", 'note,a,b,c,d\n"é\n""x""\r\n",1,0,0,0\ny,oops,0,0,0\nz,3,0,0,0\n')
    command = ["predict", "linear", rows, "--column", "a,b,c,d", "--output", output, "--resume"]
    assert batchyard(*command)[0] == 1
    whole = Path(output).read_bytes()
    edges = [found.start() + step for found in re.finditer(b"\n|\xc3", whole) for step in (0, 1)]
    for length in {3, len(whole) - 9, *edges}:
        Path(output).write_bytes(whole[:length])
        code, _, stderr = batchyard(*command)
        assert (code, "1 of 3 inputs failed" in stderr, Path(output).read_bytes()) == (1, True, whole), length


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_earlier_results_and_inputs_are_never_destroyed(batchyard, output):
    command = ["--column", "review", "--output", output]
    assert batchyard("predict", "probe", write("t.csv", CLEAN), *command)[0] == 0
    Path(output).write_bytes(earlier := Path(output).read_bytes()[:-5])
    changed, short = write("u.csv", CLEAN.replace("2,", "9,")), write("v.csv", "id,review\n1,good\n")
    for arguments, message in [
        (["probe", "t.csv", *command], "add --resume"),
        (["narrow", "t.csv", *command, "--resume"], "serve that revision again"),
        (["probe", "t.csv", *command, "--resume", "--parameters", '{"a": 1}'], "other --parameters"),
        (["probe", "t.csv", "--column", "id", *command[2:], "--resume"], "another --column"),
        (["probe", changed, *command, "--resume"], "u.csv:3 is from another input"),
        (["probe", short, *command, "--resume"], "more rows than the input"),
        (["probe", output, *command, "--resume"], "is an input"),
        (["probe", "t.csv", "--output", "u.csv", "--resume"], "its header is not"),
        (["probe", "t.csv", "--output", write("w.jsonl", '{"a": 1}'), "--resume"], "was not written by"),
        (["probe", "t.csv", "--output", "out.xlsx"], "must end in"),
        (["probe", "t.csv", "--resume"], "needs the --output"),
    ]:
        code, _, stderr = batchyard("predict", *arguments)
        assert (code, message in stderr, Path(output).read_bytes()) == (2, True, earlier), stderr


def test_bench_reads_a_table_and_learns_from_the_server_which_precisions_would_pay(batchyard):
    code, out, _ = batchyard("bench", "half", write("t.csv", CLEAN), "--callers", 1, "--seconds", 1, "--json")
    pays = {"float32": True, "bfloat16": is_bfloat16_fast(), "int8": has_int8_dot_product()}
    report, expected = json.loads(out), [precision for precision in pays if pays[precision]]
    assert (code, report["setup"]["faster_precisions"]) == (0, expected)
    assert report["levels"][0]["answered"]


def peak_bytes(process, until):
    """Follow a process's peak memory. Its `ru_maxrss` would start from that of the tests' own process."""
    peak = 0
    while process.poll() is None and not until():
        with contextlib.suppress(TypeError):  # A process that has just ended shows no memory.
            peak = (
                int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
            )
        time.sleep(0.02)
    return peak


@contextlib.contextmanager
def predicting(rows, output):
    command = [BATCHYARD, "predict", "linear", rows, "--output", output, "--resume", "--concurrency", "4"]
    with subprocess.Popen([*command, "--priority", "low"]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_100_000_rows_survive_two_kills_in_constant_memory(batchyard):
    for name, count in {"small.csv": 2000, "large.csv": 100_000}.items():
        rows = (f'{n:07},"{"two lines " * 10}\n",{n},0,0,0\n' for n in range(count))
        write(name, "id,note_id,a,b,c,d\n" + "".join(rows))
    with predicting("small.csv", "small-out.csv") as process:
        small = peak_bytes(process, lambda: False)
    assert process.returncode == 0

    output, peaks = Path(write("out.csv", "")), []
    for size in (2e6, 5e6):
        with predicting("large.csv", output) as process:
            peaks.append(peak_bytes(process, lambda size=size: output.stat().st_size > size))
            process.send_signal(signal.SIGSTOP)
            code, _, stderr = batchyard("predict", "linear", "large.csv", "--output", output, "--resume")
            assert (code, "another run is writing" in stderr) == (2, True)
        assert process.returncode == -signal.SIGKILL
    with predicting("large.csv", output) as process:
        peaks.append(peak_bytes(process, lambda: False))
    assert process.returncode == 0

    found = [(row[0], round(float(row[6]))) for row in table(output)[1:]]
    assert found == [(f"{n:07}", n) for n in range(100_000)]
    print(f"Peak memory: {small / 2**20:.1f} MiB for 2,000 rows, {max(peaks) / 2**20:.1f} MiB for 100,000")
    assert max(peaks) < small + 8 * 2**20
