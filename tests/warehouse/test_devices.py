import pytest

from calib.warehouse.devices import built_in_catalogue
from calib.warehouse.errors import InputError

CATALOGUE = built_in_catalogue()


@pytest.mark.parametrize(
    ("spelling", "device_id", "link"),
    [
        ("Tesla V100-SXM2-16GB", "v100_sxm_16gb", "nvlink"),
        ("Tesla V100-PCIE-32GB", "v100_pcie_32gb", "pcie"),
        ("A100-SXM4-40GB", "a100_sxm_40gb", "nvlink"),
        ("NVIDIA A100-PG509-200", "a100_sxm_40gb", "nvlink"),
        ("NVIDIA A100-SXM4-80GB", "a100_sxm_80gb", "nvlink"),
        ("a100_80gb", "a100_sxm_80gb", "nvlink"),
        ("NVIDIA A100-PCIE-40GB", "a100_pcie_40gb", "pcie"),
        ("NVIDIA A100 80GB PCIe", "a100_pcie_80gb", "pcie"),
        ("NVIDIA A40", "a40", "pcie"),
        ("NVIDIA L40S", "l40s", "pcie"),
        ("NVIDIA H100 80GB HBM3", "h100_sxm", "nvlink"),
        ("h100", "h100_sxm", "nvlink"),
        ("NVIDIA H100", "h100_oem", "nvlink"),
        ("NVIDIA H100 PCIe", "h100_pcie", "pcie"),
        ("NVIDIA H100 NVL", "h100_nvl", "pcie"),
        ("NVIDIA H200", "h200_sxm", "nvlink"),
        ("NVIDIA GH200 120GB", "gh200", "nvlink"),
        ("NVIDIA B200", "b200_sxm", "nvlink"),
        ("NVIDIA GB200", "gb200", "nvlink"),
        ("NVIDIA H800", "h800_sxm", "nvlink"),
        ("NVIDIA H800 PCIe", "h800_pcie", "pcie"),
        ("NVIDIA H20", "h20", "nvlink"),
        ("NVIDIA H20-3e", "h20_3e", "nvlink"),
        ("NVIDIA A800-SXM4-80GB", "a800_sxm_80gb", "nvlink"),
        ("NVIDIA A800 80GB PCIe", "a800_pcie_80gb", "pcie"),
        ("NVIDIA B300 SXM6 AC", "b300_sxm", "nvlink"),
        ("NVIDIA GB300", "gb300", "nvlink"),
        ("Tesla T4", "t4", "pcie"),
        ("NVIDIA L4", "l4", "pcie"),
        ("NVIDIA L40", "l40", "pcie"),
        ("NVIDIA A10", "a10", "pcie"),
        ("NVIDIA A10G", "a10g", "pcie"),
        ("NVIDIA RTX A6000", "rtx_a6000", "pcie"),
        ("NVIDIA GeForce RTX 4090", "rtx_4090", "pcie"),
        ("NVIDIA GeForce RTX 5090", "rtx_5090", "pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx_pro_6000", "pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx_pro_6000_server", "pcie"),
        ("AMD Instinct MI300A", "mi300a", "infinity_fabric"),
        ("AMD Instinct MI350X", "mi350x", "infinity_fabric"),
        ("AMD Instinct MI355X", "mi355x", "infinity_fabric"),
        ("AMD Instinct MI250X", "mi250x", "infinity_fabric"),
        ("AMD Instinct MI300X VF", "mi300x", "infinity_fabric"),
    ],
)
def test_a_drivers_name_finds_its_part_and_link(spelling, device_id, link):
    device = CATALOGUE.resolve(spelling)
    assert (device.id, device.link) == (device_id, link)


def test_no_spelling_is_claimed_by_two_parts():
    for device in CATALOGUE.devices.values():
        assert {CATALOGUE.resolve(spelling).id for spelling in (device.id, device.name, *device.aliases)} == {device.id}


def test_every_figure_has_a_source():
    assert all(device.source for device in CATALOGUE.devices.values() if device.peak_tflops or device.memory_gb_per_s)


def test_a_sustained_rate_has_a_source_and_is_below_its_peak():
    measured = [device for device in CATALOGUE.devices.values() if device.sustained_tflops]
    assert measured
    for device in measured:
        assert device.sustained_source
        assert all(rate < device.peak(name) for name, rate in device.sustained_tflops.items())


def test_a_plain_name_that_a_warehouse_holds_stays_the_id_of_its_part():
    catalogue = CATALOGUE.continuing({"NVIDIA H800", "h100_sxm", "Acme X1"})
    assert {catalogue.resolve(name).id for name in ("NVIDIA H800", "h800", "h800_sxm")} == {"NVIDIA H800"}
    assert catalogue.resolve("NVIDIA H800").link_gb_per_s == 200
    assert (catalogue.resolve("h100").id, catalogue.find("Acme X1")) == ("h100_sxm", None)


@pytest.mark.parametrize("stored", [("L4", "l4"), ("L4", "NVIDIA L4"), ("H800", "NVIDIA H800", "h800_sxm")])
def test_spellings_that_were_stored_apart_stay_apart(stored):
    catalogue = CATALOGUE.continuing(stored)
    assert [catalogue.resolve(name).id for name in stored] == list(stored)
    assert all(catalogue.resolve(name).peak("bf16") for name in stored)


def test_weight_only_quantisation_runs_at_the_16_bit_peak():
    h100 = CATALOGUE.resolve("h100")
    assert (h100.peak("bf16"), h100.peak("fp8_block"), h100.peak("int4_wo"), h100.peak("nvfp4")) == (
        989,
        1979,
        989,
        None,
    )


def test_an_unknown_device_keeps_its_name_and_has_no_datasheet():
    device = CATALOGUE.resolve(" Acme  X1 ")
    assert (device.id, device.peak("bf16")) == ("Acme X1", None)


def test_users_add_devices_and_correct_figures():
    entries = {"x1": {"aliases": ["Acme X1"], "peak_tflops": {"bf16": 10}}, "a40": {"power_w": 250}}
    catalogue = CATALOGUE.extended(entries, "calib.toml")
    assert catalogue.resolve("ACME x1").peak("bf16") == 10
    assert (catalogue.resolve("NVIDIA A40").power_w, catalogue.resolve("NVIDIA A40").sms) == (250, 84)


def test_a_corrected_peak_drops_the_rates_that_were_measured_under_the_old_one():
    entries = {"h100_sxm": {"peak_tflops": {"bf16": 800, "fp8": 1979}}}
    assert list(CATALOGUE.extended(entries, "calib.toml").resolve("h100").sustained_tflops) == ["fp8"]


@pytest.mark.parametrize("entry", [{"peak": 3}, {"memory_gib": -1}, 7])
def test_a_bad_entry_names_its_file_and_device(entry):
    with pytest.raises(InputError, match=r"calib\.toml: device 'x1'"):
        CATALOGUE.extended({"x1": entry}, "calib.toml")
