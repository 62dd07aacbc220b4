"""The example, the benchmarks and the code in the docs run, and say what the docs claim."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_runs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [str(page.relative_to(ROOT)) for page in PAGES if "```python" in page.read_text()]


def output_of(script, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / script, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_digits_train_only_with_gradops():
    pytest.importorskip("sklearn")
    output = output_of("examples/digits.py", "--steps", "200", "--rounds", "1")
    assert re.search(r"stock +NaN weights at step \d+;", output)
    assert float(re.search(r"gradops +finite for all 200 steps.* ([\d.]+)%", output)[1]) > 95
    assert re.search(r"lgamma +stock +\d+ us +gradops +\d+ us", output)


def test_benchmarks_run(device):
    common = ["--ops", "tanh", "hypot", "cbrt", "--device", device]
    assert "Geometric mean of 2" in output_of("benchmarks/speed.py", *common, "--seconds", "0", "--side", "8")
    assert "Within budget: gradops 3 of 3, torch 1 of 2" in output_of(
        "benchmarks/accuracy.py", *common, "--points", "200"
    )


@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_code_in_the_docs(page):
    """Each `print` is followed by a comment with what it prints."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    expected = re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert expected
    if "sklearn" in code:
        pytest.importorskip("sklearn")
    assert assert_runs(code).splitlines() == expected


def test_the_api_page_is_current():
    listed = (ROOT / "docs" / "api.md").read_text().split("`python tools/api_page.py`:\n")[1]
    assert listed == output_of("tools/api_page.py") + "\n<!-- end -->\n", "run ./dev figures api_page"


def test_gamma_factors_fit():
    pytest.importorskip("sklearn")
    output = output_of("examples/gamma_factors.py", "--steps", "150")
    assert [float(elbo) > -200 for elbo in re.findall(r"gradops: ELBO +(\S+)", output)] == [True, True]


def test_gamma_benchmark_runs(device):
    assert "Dirichlet: rsample + backward" in output_of(
        "benchmarks/gamma_speed.py", "--side", "8", "--seconds", "0", "--device", device
    )


def test_mixture_fits_as_with_torch():
    pytest.importorskip("sklearn")
    theirs, ours = map(float, re.findall(r"log-likelihood (\S+)", output_of("examples/mixture.py", "--steps", "30")))
    assert ours == pytest.approx(theirs, abs=2e-4)
    assert ours > -6.2  # a standard normal has -6.4


def test_alignment_trains_only_with_the_nearest_rotation():
    pytest.importorskip("sklearn")
    output = output_of("examples/alignment.py", "--steps", "400")
    unaligned, aligned = map(float, re.findall(r"([\d.]+)%", output))
    assert re.search(r"svd +NaN weights at step 1\n", output)
    assert aligned > unaligned + 10


def test_product_benchmark_runs():
    assert "| float64 |" in output_of("benchmarks/products.py", "--count", "3")


def test_patched_calls_benchmark_runs():
    assert "cdist, 8 x 3" in output_of("benchmarks/patched_calls.py", "cdist, 8|32 x 10", "--seconds", "0")


def test_linalg_benchmark_runs(device):
    assert "Geometric mean" in output_of(
        "benchmarks/linalg_speed.py", "--batch", "3", "--seconds", "0", "--device", device
    )


def test_audit_names_the_line_and_patch_makes_the_model_train(tmp_path):
    pytest.importorskip("sklearn")
    script = "examples/edge_features.py"
    output = output_of(script, "--steps", "60", "--plot", tmp_path / "losses.png")
    line = int(re.search(r"edge_features.py:(\d+) +hypot +NaN gradient", output)[1])
    assert "torch.hypot" in (ROOT / script).read_text().splitlines()[line - 1]
    assert "stock: last loss nan" in output
    assert float(re.search(r"patched: .* ([\d.]+)%", output)[1]) > 90
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_a_force_field_fits_as_in_eager_torch():
    output = output_of("examples/force_field.py", "--steps", "150", "--clusters", "4")
    eager, fused = map(float, re.findall(r"([\d.]+)% off", output))
    assert fused == pytest.approx(eager, abs=1) and fused < 5


def test_fused_formula_benchmark_runs(device):
    arguments = ["--size", "64", "--order", "2", "--seconds", "0", "--device", device]
    assert "| geometric mean |" in output_of("benchmarks/fused_formulas.py", *arguments)


@pytest.mark.parametrize("kind", ["scan", "root"])
def test_loop_benchmark_runs(device, kind):
    assert "| geometric mean |" in output_of("benchmarks/loops.py", kind, "--seconds", "0", "--device", device)


def test_spiking_neurons_learn_as_in_a_loop():
    pytest.importorskip("sklearn")
    output = output_of("examples/spiking_digits.py", "--epochs", "3", "--times", "12")
    loop, scan = map(float, re.findall(r"([\d.]+)% of", output))
    assert scan == pytest.approx(loop, abs=3) and scan > 80


def test_draws_through_a_quantile_have_unbiased_gradients():
    rows = output_of("examples/mixture_draws.py", "--draws", "200000").splitlines()[1:]
    exact, by_quantile, by_component = ([float(x) for x in row.split()[-9:]] for row in rows)
    assert by_quantile == pytest.approx(exact, abs=0.01) and by_component != pytest.approx(exact, abs=0.1)


def test_overhead_benchmark_runs():
    assert "under audit()" in output_of("benchmarks/patch_overhead.py", "--rounds", "1")


def test_lanczos_matches_the_dense_hessian():
    pytest.importorskip("sklearn")
    rows = re.findall(r"^Hessian, \w+(.*)", output_of("examples/hessian_spectrum.py", "--steps", "30"), re.MULTILINE)
    lanczos, dense = ([float(value) for value in row.split()] for row in rows)
    assert len(dense) == 5
    assert lanczos == pytest.approx(dense, rel=1e-8)


def test_in_place_benchmark_sees_the_memory():
    output = output_of("benchmarks/inplace_speed.py", "--sizes", "5000", "--seconds", "0")
    assert re.findall(r"us, (\d+)", output) == ["0", "0", "2"]


def test_reduction_benchmark_runs(device):
    arguments = ["--shrink", "500", "--seconds", "0", "--device", device]
    assert "Geometric mean" in output_of("benchmarks/reduction_speed.py", *arguments)


def test_extreme_input_benchmark_runs():
    arguments = ["--ops", "sin", "cbrt", "--size", "64", "--seconds", "0", "--over", "0"]
    assert re.search(r"\| sin (\| [\d.]+ ){7}\|", output_of("benchmarks/extreme_inputs.py", *arguments))


def test_forward_and_backward_allocate_only_their_results():
    output = output_of("benchmarks/scaling.py", "--ops", "tanh", "hypot", "--sizes", "5000")
    assert re.findall(r"^\| (\w+) .* ns, (\d+)", output, re.MULTILINE) == [("tanh", "2"), ("hypot", "3")]


def test_training_step_benchmark_runs():
    assert "| a gradient penalty |" in output_of("benchmarks/training_steps.py", "--eager", "--seconds", "0")


def test_special_benchmark_runs():
    assert output_of("benchmarks/special_speed.py", "--size", "64", "--seconds", "0").count("Geometric mean") == 2
