import pytest
import sklearn
from sklearn.utils.estimator_checks import parametrize_with_checks

from fsl_fast import FewShotClassifier
from tests.library.parts import clusters

# test_order_and_company_do_not_matter checks the same to 1e-5.
DO_NOT_APPLY = {"check_methods_subset_invariance": "it asks for 1e-7, which float32 does not have"}


@pytest.mark.filterwarnings("ignore:The probabilities are a guess")
@parametrize_with_checks(
    [FewShotClassifier(), FewShotClassifier(method="proto", method_options={"prototypes": 2})],
    expected_failed_checks=lambda _: DO_NOT_APPLY,
)
def test_the_estimator_checks(estimator, check):
    check(estimator)


def test_x_and_y_are_the_examples_and_their_labels():
    rows, labels = clusters(3, 4)
    ours, theirs = FewShotClassifier().fit(examples=rows, labels=labels), FewShotClassifier().fit(X=rows, y=labels)
    assert (ours.predict_proba(examples=rows) == theirs.predict_proba(X=rows)).all()
    assert (ours.predict(examples=rows) == theirs.predict(X=rows)).all()
    assert ours.score(examples=rows, labels=labels) == theirs.score(X=rows, y=labels) == 1
    with pytest.raises(TypeError, match="Give each once"):
        ours.fit(rows, labels, labels=labels)


def test_metadata_is_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        FewShotClassifier().set_score_request(sample_weight=True).set_fit_request(metadata=False)
        assert FewShotClassifier().set_predict_request(parent=True).get_metadata_routing().predict.requests["parent"]
