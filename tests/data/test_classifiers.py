"""From a user's files, through training, to predictions."""

import csv
import io
import json
import random
import shutil
import tarfile

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from easgd.data.tokens import UNKNOWN, train_tokenizer
from easgd.tasks.classification import classification_totals, per_label_metrics
from easgd.tasks.models.convnet import augment
from easgd.util.errors import UsageError
from support import runs
from support.centers import Center
from support.processes import command
from support.settings import quick_load
from support.shared import once

WORDS = {"=fruit": "apple pear plum", "007": "hammer saw drill", "动物": "cat dog horse"}
SMALL = ["model.hidden_size=16", "model.embedding_size=16", "model.dropout=0", "train.batch_size=16", "train.epochs=8"]


def write_texts(path, labels_in_a_row=1, weights=None):
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["Complaint", "label"])
        for _ in range(400):
            labels = sorted(set(generator.choices(list(WORDS), weights, k=labels_in_a_row)))
            table.writerow(
                [" and ".join(f"the {generator.choice(WORDS[label].split())}" for label in labels), ";".join(labels)]
            )
    return f"data.train={path}"


def train(folder, experiment, *overrides):
    runs.train(folder, *overrides, job=[f"+experiment={experiment}"])
    return runs.summary(folder)["metrics"]["test"]


def predict(model, path, *flags, code=0):
    job = command("easgd.predict", model, path, *flags)
    assert job.wait() == code, job.output
    return job.output


def predicted(model, path):
    predict(model, path, "--output", output := path.with_name("out.jsonl"))
    return [json.loads(line) for line in output.read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Moved away from its run, and its data deleted."""
    return once("classifier", lambda: moved_model(tmp_path_factory.mktemp("texts")))


def moved_model(folder):
    assert train(folder / "run", "lstm", write_texts(folder / "texts.csv"), *SMALL)["accuracy"] == 1
    (folder / "texts.csv").unlink()
    return shutil.move(folder / "run" / "model", folder / "moved")


def test_predictions_keep_the_order_and_the_other_columns(model, tmp_path):
    (tmp_path / "in.csv").write_text("id;prediction;complaint\n01;old;the dog\n02;;\n" + "03;x;the saw\n" * 300)
    first, empty, *rest = predicted(model, tmp_path / "in.csv")
    assert 1 / 3 < first.pop("probability") <= 1
    assert first == {"id": "01", "input_prediction": "old", "complaint": "the dog", "prediction": "动物"}
    assert empty["id"] == "02" and empty["prediction"] in WORDS
    assert [row["prediction"] for row in rest] == ["007"] * 300


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "the dog, the cat\nthe saw, the drill\n"),
        ("column.csv", 'Text\n"the dog, the cat"\nthe saw\n'),
        ("headless.tsv", "1\tthe dog\n2\tthe saw\n"),
        ("strings.json", '["the dog \\ud83d", "the saw"]'),
    ],
)
def test_texts_need_no_label_and_no_header(model, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [row["prediction"] for row in predicted(model, tmp_path / name)] == ["动物", "007"]


def test_an_empty_line_of_a_single_column_keeps_its_place(model, tmp_path):
    (tmp_path / "in.csv").write_text("\ntext\nthe dog\n\nthe saw\n\n")
    assert [row["text"] for row in predicted(model, tmp_path / "in.csv")] == ["the dog", "", "the saw"]


def test_csv_output_holds_no_formula(model, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": "=the pear", "@note": " +cmd;=x", "amount": -1.5}))
    header, row = csv.reader(io.StringIO(predict(model, tmp_path / "in.jsonl")))
    assert header[1] == "'@note" and row[:4] == ["'=the pear", "' +cmd;'=x", "-1.5", "'=fruit"]


def test_a_failure_leaves_an_earlier_output_whole(model, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n" + "1,the dog\n" * 2500 + "2,the dog,the cat\n")
    (output := tmp_path / "out.csv").write_text("earlier")
    assert "3 cells at row 2502" in predict(model, tmp_path / "in.csv", "--output", output, code=2)
    assert "holds no model" in predict(tmp_path, tmp_path / "in.csv", "--output", output, code=2)
    assert "another file than the input" in predict(model, output, "--output", output, code=2)
    assert output.read_text() == "earlier"


@pytest.mark.parametrize("exchange", ["allreduce", "server"])
def test_multi_label_data_gives_figures_and_predictions_for_each_label(tmp_path, exchange):
    settings = [write_texts(tmp_path / "texts.csv", 2), *SMALL, "train.epochs=14", f"exchange={exchange}"]
    metrics = train(tmp_path / "run", "lstm", *settings)
    assert min(metrics[f"{figure}/{label}"] for figure in ("precision", "recall", "f1") for label in WORDS) > 0.8
    (tmp_path / "in.txt").write_text("the plum and the horse\n")
    assert sorted(predicted(tmp_path / "run", tmp_path / "in.txt")[0]["prediction"]) == ["=fruit", "动物"]


def test_per_label_figures_on_a_worked_example():
    logits, true = torch.tensor([[1.0, -1], [1, -1], [-1, -1]]), torch.tensor([[1, 1], [0, 0], [0, 0]]).bool()
    metrics = per_label_metrics(classification_totals(logits, true), ["a", "b"])
    assert metrics == pytest.approx(
        {"precision/a": 0.5, "recall/a": 1, "f1/a": 2 / 3, "precision/b": 0, "recall/b": 0, "f1/b": 0}
    )


def test_balanced_sampling_draws_each_class_equally_often(tmp_path):
    task = quick_load(
        ["+experiment=lstm", write_texts(tmp_path / "texts.csv", weights=[20, 1, 1]), "data.balance=true"]
    )[1]()
    generator = torch.Generator().manual_seed(0)
    labels = torch.cat([task.batch("train", rows)[-1] for _ in range(10) for rows in task.epoch(64, generator)])
    assert (labels.bincount() / len(labels)).tolist() == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize(("header", "frozen"), [("", True), ("3 2\n", False)], ids=["glove", "word2vec"])
def test_word_vectors_start_the_embedding_and_may_stay(tmp_path, header, frozen):
    (tmp_path / "vectors.txt").write_text(header + "Apple 1 2 \nunseen 3 4\n. . . 5 6\n")
    vectors = [f"data.vectors={tmp_path / 'vectors.txt'}", f"model.freeze_embedding={frozen}"]
    train(tmp_path / "run", "lstm", write_texts(tmp_path / "texts.csv"), *SMALL, *vectors, "train.epochs=0.3")
    vocabulary = json.loads((tmp_path / "run/model/tokenizer.json").read_text())["model"]["vocab"]
    apple = load_file(tmp_path / "run/model/model.safetensors")["embedding.weight"][vocabulary["apple"]].tolist()
    assert apple == pytest.approx([1, 2], abs=0.2) and (apple == [1, 2]) == frozen and "unseen" in vocabulary
    assert len(predicted(tmp_path / "run", tmp_path / "texts.csv")) == 400


@pytest.mark.parametrize(
    ("content", "message"),
    [("apple 1 2\npear 1\n", "at line 2"), ("apple 1 x\n", "other than a number at line 1"), ("zzz 1 2\n", "none of")],
)
def test_bad_word_vectors_are_refused(tmp_path, content, message):
    (tmp_path / "vectors").write_text(content)
    with pytest.raises(UsageError, match=message):
        quick_load(["+experiment=lstm", write_texts(tmp_path / "texts.csv"), f"data.vectors={tmp_path / 'vectors'}"])[
            1
        ]()


@pytest.mark.parametrize(
    ("seen", "new"),
    [
        ("我的卡在哪里", "卡在我的哪里"),
        ("บัตรของฉันอยู่ที่ไหน", "ฉันอยู่ที่บัตร"),
        ("मेरा कार्ड कहाँ है", "कार्ड मेरा है"),
        ("Где моя карта", "КАРТА моя"),
    ],
)
def test_a_new_sentence_in_any_script_is_made_of_known_pieces(seen, new):
    ids = train_tokenizer([seen] * 3, vocab_size=100, max_length=50).encode(new).ids
    assert len(ids) > 1 and UNKNOWN not in ids


def write_images(folder, count):
    generator = random.Random(0)
    for label, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            image = Image.new("RGB", (9 + number, 12), tuple(value + generator.randrange(50) for value in colour))
            image.convert(["RGB", "P", "RGBA"][number % 3]).save(
                folder / label / f"{number}.{'png' if number % 3 else 'JPG'}"
            )


@pytest.mark.e2e
def test_images_train_and_are_classified_from_a_folder_or_an_archive(tmp_path):
    write_images(tmp_path / "set/train", 40)
    write_images(tmp_path / "set/test", 3)
    (tmp_path / "set/train/red/2024").mkdir()
    (tmp_path / "set/train/red/1.png").rename(tmp_path / "set/train/red/2024/1.png")
    (tmp_path / "set/train/red/.DS_Store").touch()
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "set", "set")
    settings = ["model.image_size=8", "model.channels=[8]", "train.batch_size=8", "train.epochs=15", "eval.metric=loss"]
    tasks = [quick_load(["+experiment=cifar", f"data.train={tmp_path / name}"])[1]() for name in ("set", "set.tar.gz")]
    assert tasks[0].fingerprint() == tasks[1].fingerprint() and [tasks[0].size(s) for s in ("val", "test")] == [8, 6]
    assert train(tmp_path / "run", "cifar", f"data.train={tmp_path / 'set'}", *settings)["accuracy"] == 1
    rows = predicted(tmp_path / "run", tmp_path / "set/test")
    assert [row["prediction"] for row in rows] == [row["path"].partition("/")[0] for row in rows] and len(rows) == 6
    (tmp_path / "set/train/red/broken.png").write_text("no image")
    with pytest.raises(UsageError, match=r"red/broken\.png"):
        quick_load(["+experiment=cifar", f"data.train={tmp_path / 'set'}"])[1]()


def test_augmentation_only_shifts_and_mirrors():
    images = torch.zeros(300, 7, 7, 3)
    images[:, 3, 1] = 1
    places = {tuple(place) for place in augment(images, 1, True)[..., 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (2, 3, 4) for column in (0, 1, 2, 4, 5, 6)}


def finetune_settings(folder):
    import transformers

    words, base = (
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *" ".join(WORDS.values()).split()],
        folder / "base",
    )
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(base)
    config = transformers.DistilBertConfig(vocab_size=len(words), dim=32, hidden_dim=32, n_layers=3, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(base)
    return [write_texts(folder / "texts.csv"), f"model.name={base}", "optimizer.lr=0.01"]


def test_a_standalone_center_gets_no_frozen_weights_and_its_export_predicts_like_the_workers(tmp_path):
    center, settings = Center(tmp_path / "center"), finetune_settings(tmp_path)
    settings += ["exchange=server", f"exchange.address={center.address}", f"run.dir={tmp_path / 'worker'}"]
    worker = command("easgd.train", "+experiment=finetune", *settings, "train.epochs=1")
    assert worker.wait() == 0, worker.output
    assert [path.name for path in center.folder.glob("model/*.safetensors")] == ["trained.safetensors"]
    assert not any("embeddings" in name for name in load_file(center.folder / "model" / "trained.safetensors"))
    (whole,) = (tmp_path / "worker").rglob("model.safetensors")
    assert predicted(center.folder, tmp_path / "texts.csv") == predicted(whole.parent, tmp_path / "texts.csv")


@pytest.mark.e2e
def test_a_hugging_face_model_sends_only_what_trains_and_exports_for_from_pretrained(tmp_path):
    import transformers

    settings = finetune_settings(tmp_path)
    assert (
        train(tmp_path / "run", "finetune", *settings, "train.epochs=12", "easgd.wire=null", "easgd.tau=4")["accuracy"]
        == 1
    )

    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert tuned.config.id2label[int(tuned(**tokenizer("the saw", return_tensors="pt")).logits.argmax())] == "007"
    trainable = sum(p.numel() for name, p in tuned.named_parameters() if "layer.2" in name or "classifier" in name)
    summary = runs.summary(tmp_path / "run")
    assert summary["bytes_sent"] == pytest.approx(2 * (summary["steps"] / 4 + 1) * 4 * trainable, rel=0.03)
    rows = predicted(tmp_path / "run", tmp_path / "texts.csv")
    assert all(row["prediction"] == row["label"] for row in rows)
