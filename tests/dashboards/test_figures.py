import pytest
from bokeh.core.validation import check_integrity
from bokeh.document import Document

from calib.dashboards.rendering import chart_template
from calib.dashboards.views import CHARTS


@pytest.mark.parametrize("name", CHARTS)
def test_a_template_is_a_sound_document_with_its_layers_and_no_log_axis_from_zero(name):
    template, chart = chart_template(name), CHARTS[name]
    document = Document.from_json(template["doc"])
    [figure] = document.roots
    assert figure.id == template["root_id"]
    assert not check_integrity(document.models).error
    assert all(document.get_model_by_name(f"layer-{index}") for index in range(len(chart.layers)))
    assert all(span.start > 0 for span, log in zip((figure.x_range, figure.y_range), chart.log, strict=True) if log)
