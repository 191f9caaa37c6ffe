"""The positive set is the disease, or is asked for, or is absent."""

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

import dr_lab
from dr_lab import DrLabError
from tests.helpers import of, plan_of, probabilities, read_set, touch


def read(root, labels, column="label", **settings):
    """The first class is the commonest."""
    rows = [labels[0], labels[0], *labels]
    touch(root, *(f"{number}.png" for number in range(len(rows))))
    (root / "t.csv").write_text(f"image,{column}\n" + "".join(f"{n},{label}\n" for n, label in enumerate(rows)))
    return read_set(root, label=column, **settings).classes


@pytest.mark.parametrize(
    ("diseased", "healthy"),
    [
        (["PNEUMONIA"], ["NORMAL"]),
        (["1.0"], ["0.0"]),
        (["Yes"], ["No"]),
        (["TRUE"], ["FALSE"]),
        (["Parasitized"], ["Uninfected"]),
        (["Ill"], ["Not Ill"]),
        (["abnormal"], ["normal"]),
        (["not normal"], ["normal"]),
        (["unhealthy"], ["healthy"]),
        (["malignant"], ["benign", "normal"]),
        (["glioma", "meningioma"], ["notumor"]),
        (["MildDemented", "VeryMildDemented"], ["NonDemented"]),
        (["Mild Dementia", "Moderate Dementia"], ["Non Demented"]),
        (["CT_COVID"], ["CT_NonCOVID"]),
        (["covid", "no_covid_pneumonia"], ["normal"]),
        (["Mild Impairment"], ["No Impairment"]),
        (["1 - Mild", "nodule", "non-proliferative"], ["0 - No_DR"]),
        (["COVID", "Non-COVID"], ["Normal lungs"]),
        (["Lung Opacity", "No Lung Opacity / Not Normal"], ["Normal"]),
    ],
)
def test_the_disease_is_positive_whichever_is_commoner(tmp_path, diseased, healthy):
    for labels in (diseased + healthy, healthy + diseased):
        assert set(read(tmp_path, labels).positive) == {name.removesuffix(".0") for name in diseased}


def test_no_finding_is_health_also_when_it_is_the_finding_asked_for(tmp_path):
    assert read(tmp_path, ["No Finding", "Mass|Nodule", "Mass"], findings="No Finding").positive == (
        "any other finding",
    )


def test_one_in_a_column_called_normal_is_health(tmp_path):
    assert read(tmp_path, ["0", "1"], column="is_normal").positive == ("0",)
    with pytest.raises(DrLabError, match="Which class"):
        read(tmp_path, ["0", "1"], column="Non-Glaucoma")


def test_a_doubtful_third_class_is_not_taken_for_disease(tmp_path):
    assert not read(tmp_path, ["yes", "no", "pred"]).positive
    assert not read(tmp_path, ["benign", "benign_without_callback", "malignant"]).positive
    for labels in (["0", "1", "-1"], ["normal", "ill", "Unlabeled"]):
        with pytest.raises(DrLabError, match=f"has '{labels[2]}'"):
            read(tmp_path, labels)


@pytest.mark.parametrize("labels", [["all", "hem"], ["1", "2"], ["benign", "normal"]])
def test_two_classes_with_no_sign_are_asked_about(tmp_path, labels):
    with pytest.raises(DrLabError, match=rf"(?s)Which class is the disease.*data\.positive={labels[0]} \(3 images\)"):
        read(tmp_path, labels)
    assert read(tmp_path, labels, positive=labels[0]).positive == (labels[0],)


def test_more_classes_get_macro_results(tiny, graded):
    del tiny["strategies"]
    results = dr_lab.run(tiny, "data.ordinal=false", "wandb.mode=offline", "training.epochs=2")
    summary = results.summary.query("strategy == 'none' and decision == 'tuned'").set_index("metric").value
    assert not {"sensitivity", "ppv", "positive_auc"} & set(summary.index) and "fn_penalty" not in set(
        results.summary.strategy
    )
    rows = of(results, strategy="none")
    assert summary["macro_sensitivity"] == pytest.approx(recall_score(rows.label, rows.tuned, average="macro"))
    assert summary["macro_ppv"] == pytest.approx(precision_score(rows.label, rows.tuned, average="macro"))
    aucs = [roc_auc_score(x.label, probabilities(x), multi_class="ovr") for _, x in rows.groupby("fold")]
    assert summary["auc"] == pytest.approx(np.mean(aucs))
    page = (results.path / "report.html").read_text()
    assert "macro sensitivity" in page and "Positive:" not in page and "undefined" not in page
    logged = b"".join(path.read_bytes() for path in results.path.glob("wandb/offline-run-*/*.wandb"))
    assert b"held_out/tuned/macro_ppv" in logged and b"val/macro_sensitivity" in logged
    assert dr_lab.predict(results.path, graded / "images").prediction.nunique() == 3


@pytest.mark.parametrize(
    "setting", ["strategies=fn_penalty", "evaluation.metric=f1", "evaluation.decision.sensitivity=0.9"]
)
def test_what_needs_a_positive_set_asks_for_one(tiny, setting):
    with pytest.raises(DrLabError, match=r"data\.positive"):
        plan_of(tiny, "data.ordinal=false", setting)
