"""Which files and rows are read: folders and their splits, archives, tables and JSON."""

import bz2
import gzip
import json
import lzma

import datasets
import openpyxl
import pandas
import pyarrow
import pytest
import tiny

from autofit.api.scanning import with_data
from autofit.cli import main
from autofit.data.files.sources import open_data
from autofit.errors import BadInput
from autofit.records.file import read_run
from autofit.spec.settings import Settings
from autofit.spec.workload import Workload

WORKLOAD = Workload(model="tiny", seq=32, effective_batch=2, task="causal-lm", config=tiny.config())


def folder_of(parent, names, row=lambda name: {"text": name}):
    """Each file holds one row, which is its own name."""
    for name in names.split():
        (parent / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / name).write_text(name if name.endswith(".txt") else json.dumps(row(name)) + "\n")
    return str(parent)


def texts(source, key="data", **part):
    return [row["text"] for _, row in open_data(key, str(source), **part).records]


@pytest.mark.parametrize(
    ("names", "train", "evaluation"),
    [
        ("train.jsonl val.jsonl", "train.jsonl", "val.jsonl"),
        ("Train.jsonl VALID.jsonl test.jsonl", "Train.jsonl", "VALID.jsonl"),
        ("train.jsonl dev.jsonl validation.jsonl test.jsonl", "train.jsonl", "validation.jsonl"),
        ("training.jsonl eval.jsonl test.jsonl latest.jsonl", "training.jsonl", "eval.jsonl"),
        ("myTrainSet.jsonl testset.jsonl", "myTrainSet.jsonl", "testset.jsonl"),
        ("SFTTrain.jsonl GSM8KTest.jsonl", "SFTTrain.jsonl", "GSM8KTest.jsonl"),
        ("train_0_v2.jsonl train_1_v2.jsonl dev2.jsonl", "train_0_v2.jsonl train_1_v2.jsonl", "dev2.jsonl"),
        ("trn.jsonl tst.jsonl", "trn.jsonl", "tst.jsonl"),
        ("train.txt held-out.txt README.txt", "train.txt", "held-out.txt"),
        ("train/a.jsonl train/b.jsonl dev/a.jsonl", "train/a.jsonl train/b.jsonl", "dev/a.jsonl"),
        ("train_test/train.jsonl train_test/test.jsonl", "train_test/train.jsonl", "train_test/test.jsonl"),
        ("for_training/train.jsonl for_training/test.jsonl", "for_training/train.jsonl", "for_training/test.jsonl"),
        ("train.jsonl test.jsonl .ipynb_checkpoints/train.jsonl __MACOSX/test.jsonl", "train.jsonl", "test.jsonl"),
        ("train.jsonl train_stats.json test.jsonl test.zip.md5", "train.jsonl", "test.jsonl"),
        (
            "data/train_sft-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
            "data/train_sft-00000-of-00001.jsonl",
            "data/test_sft-00000-of-00001.jsonl",
        ),
    ],
)
def test_each_split_of_a_folder_has_its_own_files_and_no_others(names, train, evaluation, tmp_path):
    folder = folder_of(tmp_path / "set [v2]", names)
    assert (texts(folder), texts(folder, "eval_data")) == (train.split(), evaluation.split())


def test_what_describes_the_data_is_not_data(tmp_path):
    names = "a.jsonl b.json README.txt LICENSE.txt dataset_info.json metadata.json ._a.jsonl prepare.py"
    names += " $RECYCLE.BIN/$R1.jsonl state.json _temporary/0/a.jsonl unit_tests.jsonl"
    assert texts(folder_of(tmp_path, names)) == ["a.jsonl", "b.json", "unit_tests.jsonl"]


@pytest.mark.parametrize(
    ("names", "key", "message"),
    [
        ("train.jsonl", "eval_data", r"no file named as validation or test\. It holds train\.jsonl"),
        ("all.jsonl test.jsonl", "data", r"no file named as train\. It holds all\.jsonl, test\.jsonl"),
        ("train_val.jsonl test.jsonl", "data", r"ambiguous: train_val\.jsonl .* It holds test\.jsonl, train_val"),
        ("train/train.jsonl test/train.jsonl", "data", "test/train.jsonl is named as test and as train"),
        ("train.jsonl train.json", "data", "may hold the same rows"),
        ("train_v1.jsonl train_v2.jsonl", "data", "two versions"),
        ("chats.jsonl chats-final.jsonl", "data", "two versions"),
        ("qaV1.1.jsonl qaV2_cleaned.jsonl", "data", "two versions"),
        ("v1/train.jsonl v2/train.jsonl", "data", "two versions"),
        ("a.jsonl a.jsonl.gz", "data", "may hold the same rows"),
        ("a.jsonl sources.txt", "data", r"sources\.txt may be rows, or notes"),
        ("train-0.jsonl train-1.jsonl.7z", "data", r"train-1\.jsonl\.7z may hold rows"),
        ("README.txt", "data", "holds no"),
        ("sfttrain.jsonl sfttest.jsonl", "data", "may be different splits"),
        ("a.jsonl evals.jsonl", "data", "no file named as train"),
        ("train.jsonl backup/train.jsonl", "data", "may hold the same rows"),
        ("data/train-00000-of-00001.json data/train-00001-of-00002.json", "data", "may hold the same rows"),
        ("a-00000-of-00001-1f.json a-00000-of-00001-2e.json", "data", "may hold the same rows"),
        ("data/train_a-00000-of-00001.json data/train_b-00000-of-00001.json", "data", "Use split=train_a or train_b"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_its_files(names, key, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        texts(folder_of(tmp_path, names), key)


@pytest.mark.parametrize(
    "copy", ["a copy 2.jsonl", "a - Copy (2).jsonl", "a (1).jsonl", "Copy of a.jsonl", "a_old.jsonl"]
)
def test_a_copy_is_not_read_beside_its_original(copy, tmp_path):
    (tmp_path / copy).write_text('{"text": "a"}')
    assert texts(tmp_path) == ["a"]
    with pytest.raises(BadInput, match="may hold the same rows"):
        texts(folder_of(tmp_path, "a.jsonl"))


def test_a_linked_folder_is_read_once_and_a_broken_link_is_named(tmp_path):
    folder = folder_of(tmp_path / "set", "train/a.jsonl")
    for link, target in (("more", folder_of(tmp_path / "other", "b.jsonl")), ("loop", folder), ("up", tmp_path)):
        (tmp_path / "set/train" / link).symlink_to(target)
    assert texts(folder) == ["train/a.jsonl", "b.jsonl"]
    (tmp_path / "set/train/c.jsonl").symlink_to("gone")
    with pytest.raises(BadInput, match=r"c\.jsonl is a link to a file that is gone"):
        texts(folder)


def test_a_subset_and_a_split_are_chosen_by_name_or_by_the_card(tmp_path):
    folder = folder_of(tmp_path, "en/train.jsonl en/val.jsonl fr/train.jsonl fr/extra.jsonl")
    assert texts(folder, subset="en", split="validation") == ["en/val.jsonl"]
    assert (texts(folder, split="extra"), texts(folder, split="en")) == (["fr/extra.jsonl"], ["en/train.jsonl"])
    with pytest.raises(BadInput, match="has no subset de"):
        texts(folder, subset="de")
    with pytest.raises(BadInput, match="is one file, and has no splits"):
        texts(tmp_path / "en/train.jsonl", split="validation")
    subsets = [{"config_name": name, "data_files": files} for name, files in (("a", "fr/e*"), ("b", "en/t*"))]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    assert texts(folder, subset="a") == ["fr/extra.jsonl"]
    with pytest.raises(BadInput, match="Use subset=a or b"):
        texts(folder)


def test_the_files_and_columns_that_were_read_and_not_read_are_printed(tmp_path, capsys):
    folder = folder_of(tmp_path, "train.jsonl val.jsonl", lambda name: {"input_ids": [5, 6], "id": name, "note": ""})
    with_data(WORKLOAD, Settings(data=folder, eval_data=folder))
    said = capsys.readouterr().err.splitlines()
    assert said[:3] == ["data: read train.jsonl", "data: files not read: val.jsonl", "data: columns not read: id"]
    assert "eval_data: read val.jsonl" in said


def test_an_evaluation_file_that_the_training_folder_holds_is_refused(tmp_path):
    folder = folder_of(tmp_path, "a.jsonl b.jsonl", lambda _: {"input_ids": [5, 6]})
    with pytest.raises(BadInput, match=r"would be b\.jsonl, which data= trains on"):
        with_data(WORKLOAD, Settings(data=folder, eval_data=f"{folder}/b.jsonl"))


def test_a_source_with_one_split_is_not_its_own_evaluation_set(tmp_path):
    rows = datasets.Dataset.from_list([{"input_ids": [5, 6]}])
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    for source in (folder_of(tmp_path / "files", "a.jsonl", lambda _: rows[0]), str(tmp_path / "saved")):
        with pytest.raises(BadInput, match="which data= trains on"):
            with_data(WORKLOAD, Settings(data=source, eval_data=source))


def test_a_saved_set_gives_every_column_and_only_the_split_that_it_is(tmp_path):
    for split in ("train", "test"):
        rows = datasets.Dataset.from_list([{"text": split, "n": 1}])
        rows.with_format("numpy", columns=["n"]).save_to_disk(tmp_path / split)
    assert (texts(tmp_path), texts(tmp_path, "eval_data")) == (["train"], ["test"])
    assert texts(tmp_path / "test", split="test") == ["test"]
    for part, message in (({"split": "test"}, "saved as one split"), ({"subset": "fr"}, "no subsets")):
        with pytest.raises(BadInput, match=message):
            texts(tmp_path / "train", **part)
    with pytest.raises(BadInput, match="is one file"):
        texts(folder_of(tmp_path / "my_test_data", "train.jsonl") + "/train.jsonl", split="test")


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKERS |= {"zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True)}
PACKERS |= {"lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True)}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_shard_is_read_and_a_damaged_one_is_named(suffix, tmp_path):
    words = [tiny.words(9, first) for first in range(300)]
    packed = PACKERS[suffix]("".join(json.dumps({"text": each}) + "\n" for each in words).encode())
    (shard := tmp_path / f"train-1.jsonl.{suffix}").write_bytes(packed)
    assert texts(folder_of(tmp_path, "train-0.jsonl")) == ["train-0.jsonl", *words]
    half = len(packed) // 2
    has_checksum = suffix in ("gz", "bz2", "xz")
    for damaged in (
        packed[:half],
        b"",
        b"plain text",
        *[packed[:half] + b"\x55" * 9 + packed[half + 9 :]] * has_checksum,
    ):
        shard.write_bytes(damaged)
        with pytest.raises(BadInput, match=rf"train-1\.jsonl\.{suffix} cannot be read: it is damaged"):
            texts(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.tsv", 'text\tn\n"Yes" he said\t1\n"so"\t2\n', ['"Yes" he said', '"so"']),
        ("a.tsv", 'text\tn\n"never closed\t1\nnext\t2\n', ['"never closed', "next"]),
        ("a.tsv", 'text\tn\n"two\nlines, ""quoted"""\t1\n', ['two\nlines, "quoted"']),
        ("a.tsv", "text\none, two; three\n", ["one, two; three"]),
        ("a.csv", 'sep=;\nn;text\n1;a,b\nn;text\n2;"c"\n', ["a,b", "c"]),
        ("a.csv", 'n, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "text,split,subset\na,val,train\nb,test,math\n", ["a", "b"]),
        ("a.csv", ",text,\n0,None,\n1,NaN,\n", ["None", ""]),
        ("a.csv", "Report of May,\n\nMade by, me\ntext,n,m\nTotal,1,2\na,1,2\n", ["Total", "a"]),
        ("a.csv", "Notes, all of them\nn;text\n1;a,b\n", ["a,b"]),
        ("a.tsv", 'Export\ntext\tn\n"Yes" he said\t1\n', ['"Yes" he said']),
        ("a.csv", "Export\ntext\na\n", ["a"]),
        ("a.txt", '[1] A note {in braces}\n"Yes", he said\n', ["[1] A note {in braces}", '"Yes", he said']),
        ("a.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}', ["a", "b"]),
        ("a.json", '{\n "rows": [\n  {"text": "a"}\n ]\n}', ["a"]),
        ("a.jsonl", '{\n "text": "a"\n}\n{\n "text": "b"\n}\n', ["a", "b"]),
    ],
)
def test_a_table_or_a_document_gives_the_rows_that_were_meant(name, content, rows, tmp_path):
    (tmp_path / name).write_text(content)
    assert texts(tmp_path / name) == rows


def test_tab_separated_text_from_pandas_comes_back_as_it_was(tmp_path):
    written = ['"a" b', "c\td", 'e\n"f', '"']
    pandas.DataFrame({"text": written, "n": 1}).to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert texts(tmp_path / "a.tsv") == written


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b'text\tn\nx\t0\n"opens\t1\nmiddle\t2\ncloses"\t3\n', "line 3 opens a quote .* line 5 closes"),
        ("a.csv", b"text,text\na,b\n", "two columns named text"),
        ("a.csv", b"Name a city.,Oslo.\nName a river.,Nile\n", "line 1 does not look like a header"),
        ("a.csv", b"text,n\na,1\nb,2\n,\nGrand Total,3\n", "line 5 looks like a spreadsheet's totals"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b", "text": "c"}\n', "line 2 .*'text' is given twice"),
        ("a.txt", "some words".encode("utf-16-le"), "not UTF-8"),
        ("a.csv.txt", b"text,n\na,1\n", r"named as both \.csv and \.txt"),
        ("a.txt", b'{"id": 1, "messages": []}\n', r"Rename the file to \.jsonl"),
        ("a.txt", b'{"q": "a", "r": 1}\n', "holds JSON"),
        ("a.txt", b'Export\n[\n  {\n    "question": "a"\n  }\n]', "holds JSON"),
        ("a.txt", b"{'question': 'a'}\n", "holds JSON"),
        ("a.txt", b'["one", "two"]', "holds JSON"),
        ("a.txt", b"question\tanswer\na\tb\n", "holds a table"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
    ],
)
def test_a_file_that_could_be_read_in_two_ways_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        texts(tmp_path / name)


def test_a_header_of_any_names_is_found_below_a_title(tmp_path):
    (file := tmp_path / "a.csv").write_text("Export\nq,kind\nWhy?,text\n")
    assert [row for _, row in open_data("data", str(file)).records] == [{"q": "Why?", "kind": "text"}]
    file.write_text("Export, of May\nq,a\nWhy?,So.\n")
    opened = open_data("data", str(file), columns=("prompt:q", "completion:a"))
    assert list(opened.records) == [(f"{file}, line 3", {"q": "Why?", "a": "So."})]


def test_a_path_that_cannot_be_looked_at_is_named(tmp_path):
    with pytest.raises(BadInput, match=r"cannot be read \(File name too long"):
        texts(tmp_path / ("a" * 300) / "rows.jsonl")


def test_arrow_files_of_both_kinds_are_read(tmp_path):
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    pandas.DataFrame({"text": ["a", "b"]}).to_feather(tmp_path / "frame.arrow")
    assert texts(next(tmp_path.glob("saved/*.arrow"))) == texts(tmp_path / "frame.arrow") == ["a", "b"]


def test_a_workbook_is_read_below_its_title_and_one_of_several_sheets_is_asked_for(tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    for cells in (["Export"], [], ["text", "n"], ["a", 1], [7], [None, 2]):
        book.active.append(cells)
    other = book.create_sheet("more")
    book.save(file)
    assert texts(file) == texts(tmp_path) == ["a", 7, ""]
    other.append(["Made in May"])
    book.save(file)
    assert texts(file) == ["a", 7, ""]
    other.append(["text"])
    other.append([0.5])
    other["A3"].number_format = "0%"
    book.save(file)
    with pytest.raises(BadInput, match="Use subset=Sheet or more"):
        texts(file)
    with pytest.raises(BadInput, match="row 3 has a date or a formatted number in text"):
        with_data(WORKLOAD, Settings(data=str(file), subset="more"))


@pytest.mark.parametrize("depth", [300, 100_000])
def test_an_over_nested_config_or_run_exits_2_with_the_cause(depth, tmp_path, capsys):
    nested = "[" * depth + "]" * depth
    (tmp_path / "config.json").write_text(f'{json.dumps(tiny.config())[:-1]}, "extra": {nested}}}')
    (tmp_path / "result.json").write_text(f'{{"format": 1, "extra": {nested}}}')
    for command in (["plan", f"model={tmp_path}", "seq=32"], ["show", str(tmp_path)]):
        assert main(command) == 2
        assert "nested too deeply" in (said := capsys.readouterr().err) and "truncated" not in said


def test_an_oversized_run_is_called_too_large(tmp_path):
    with (tmp_path / "result.json").open("wb") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(BadInput, match="too large"):
        read_run(tmp_path)
