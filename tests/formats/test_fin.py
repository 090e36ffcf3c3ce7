import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finfarm.formats import read_job, read_text
from finfarm.operations.batchnorm.problem import Phase
from tests.samples import BNORM_CONFIG, CONV_CONFIG, CONV_KEY, job, quick


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def test_a_job():
    raw = job("applicability", "miopen_find_compile", solvers=["A", "B"])
    reading = read_text("\ufeff" + json.dumps([raw, {"steps": ["get_solvers"]}]), "in.json")
    (request,), (first, second) = reading.requests, reading.jobs
    assert (request.problem.key, request.where, request.job) == (CONV_KEY, "in.json: job 1", first.raw)
    assert (request.target.id, request.target.num_cu) == ("gfx908:sramecc+:xnack-", 120)
    assert (first.solvers, first.needs_device, second.error) == (("A", "B"), False, None)
    assert read_job(first.raw, first.where) == first


@pytest.mark.parametrize(("number", "letter"), [(0, "F"), (1, "F"), (2, "B"), (4, "W")])
def test_an_old_job(number, letter):
    old = without(CONV_CONFIG, "direction", "mode", "in_layout", "wei_layout", "out_layout")
    assert read_job(job(config=old | {"conv_mode": "conv"}, direction=number), "").problem.direction == letter


def test_the_configs_direction_decides_a_convolution():
    read = read_job(job(direction=4), "")
    assert read.problem.key == CONV_KEY and "config.direction F decides" in read.notes[0]


def test_the_jobs_direction_decides_a_batch_norm():
    read = read_job(job(config=BNORM_CONFIG, direction=4), "")
    assert (read.problem.phase, read.problem.saved, read.problem.dims) == (Phase.BACKWARD, True, 2)
    assert read.notes == ("direction selects backward, as in Fin, though forw and back say training",)


def test_same_padding_rounds_the_output_up():
    raw = job(config=CONV_CONFIG | {"pad_mode": "same"}, in_h=224, conv_stride_h=2, pad_h=0, pad_w=0)
    assert read_job(raw, "").problem.out == (112, 8)


def test_numbers_as_other_programs_write_them():
    assert read_job(job(batchsize="2", in_h=8.0, group_count=0, num_cu="120"), "").problem.key == CONV_KEY
    assert read_job(job(config=BNORM_CONFIG, forw=1.0, save=True), "").problem.saved


def test_one_job_tunas_rows_and_fins_output():
    for document in (job(), {"conv_configs": [CONV_CONFIG]}, [{"process_env": []}, {"input": job()}]):
        assert [each.problem.key for each in read_text(json.dumps(document), "").requests] == [CONV_KEY]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        *((job(arch=arch), "arch|target") for arch in ("", "gfx", "gfx9999", "gfx1100:xnack-", "gfx908 -O0")),
        (without(job(), "arch"), "arch is missing"),
        (without(job(), "config"), "config is missing"),
        (job(config=without(CONV_CONFIG, "fil_w")), "config.fil_w is missing"),
        (job("miopen_fnid"), "unknown step 'miopen_fnid'"),
        (job("perf_db_test"), "MIOpen's own solvers"),
        (job("chk_pre_compiled_kernels"), "MIOpen's own solvers"),
        (job(batchsize=float("nan")), "config.batchsize"),
        (job(wei_layout="CHWNc4"), "unsupported"),
        (job(config=CONV_CONFIG | {"fusion_mode": 1}), "unsupported"),
        (job(solvers=[1]), "solvers must be a list of names"),
        (5, "must be a JSON object"),
    ],
)
def test_a_bad_job_costs_only_itself(raw, cause):
    reading = read_text(json.dumps([job(), raw, job()]), "in")
    (fault,) = reading.errors
    assert (len(reading.requests), len(reading.jobs), fault.where) == (2, 3, "in: job 2")
    assert any(each in fault.message for each in cause.split("|"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"steps": [\n"get_solvers",]}]', "not valid JSON"),
        ('My jobs\n[{"steps": ["applicability"]}]', "all JSON"),
        ("[]", "no jobs"),
        ('[{"a":' * 20 + "1" + "}]" * 20, "nested"),
        ('[{"a":' * 50_000, "nested"),
    ],
    ids=["comma", "title", "empty", "deep", "deeper"],
)
def test_a_bad_file(text, cause):
    reading = read_text(text, "in")
    assert not reading.requests and cause in reading.errors[0].message


VALUES = st.sampled_from(
    [None, True, -1, 0, 3, 2.5, 10**30, "", "x", "trans", "NHWC", [], [[]], {}, {"cmd": 1}]
)


@quick
@given(st.sampled_from([CONV_CONFIG, BNORM_CONFIG]), st.data())
def test_any_value_gives_a_job_or_an_error(config, data):
    changes = data.draw(
        st.dictionaries(st.sampled_from([*config, *without(job(), "config")]), VALUES, max_size=3)
    )
    read = read_job(job(config=config, **changes), "")
    assert (read.error is None) != (read.problem is None)


def test_both_of_tunas_tables_are_read():
    norm = {"cmd": "bnorm", "batchsize": 2, "in_channels": 3, "in_h": 4, "in_w": 4, "mode": 1, "forw": 1}
    reading = read_text(json.dumps({"conv_configs": [CONV_CONFIG], "bn_configs": [norm]}), "rows")
    assert (len(reading.requests), reading.errors) == (2, [])
