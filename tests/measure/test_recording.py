import json
from pathlib import Path

from calib.measure.catalogue import Configuration, Decoder


def test_a_tiny_catalogue_is_recorded_and_lands_with_its_shapes(torch, cli):
    done = cli("measure", "--out", "out", "--cpu", "--configurations", 1, "--format", "json")
    (outcome,) = (row for row in done.rows if row["kind"] == "transformer")
    assert (done.status, outcome["status"], outcome["dtype"]) == (0, "measured", "fp32")
    assert outcome["name"] == "d256-h4-kv4-gelu640-v4096-s128-b1"
    assert done.err.endswith("Next: calib ingest out\n")
    assert not Path("calib.duckdb").exists()

    assert cli("ingest", outcome["path"], "--jobs", 1).status == 0
    query = "select op, device, version, timing, count(*) as calls, sum(flops) as flops from measurements group by all"
    by_op = {row["op"]: row for row in cli("sql", query, "--format", "json").rows}
    weights = 2 * (4 * 256**2 + 2 * 256 * 640) + 4096 * 256
    assert by_op["gemm"]["flops"] == 10 * 6 * 128 * weights
    assert by_op["attention"]["calls"] == by_op["attention_backward"]["calls"] == 10 * 2
    assert {"norm", "optimizer", "softmax", "embedding"} <= set(by_op)
    labels = {(row["device"], row["version"], row["timing"]) for row in by_op.values()}
    assert labels == {(outcome["device"], torch.__version__, "host")}
    (journal,) = Path("out").glob("*/journal.json")
    assert json.loads(journal.read_text())["software"]["torch"] == torch.__version__


SMALL = Decoder(n_layers=2, d_model=32, n_heads=4, n_kv_heads=2, d_ff=48, vocab_size=50, mlp="swiglu")


def test_the_model_has_the_weights_that_the_catalogue_counts(torch):
    from calib.measure.transformer import Transformer

    assert sum(each.numel() for each in Transformer(SMALL).parameters() if each.ndim == 2) == SMALL.weights


def test_attention_gives_the_same_where_pytorch_cannot_share_key_heads(torch, monkeypatch):
    from calib.measure.transformer import causal_attention

    tensors = [torch.randn(1, heads, 8, 16) for heads in (4, 2, 2)]
    shared, attend = causal_attention(*tensors), torch.nn.functional.scaled_dot_product_attention

    def older(query, key, value, is_causal):
        """Takes as many key heads as query heads."""
        return attend(query, key, value, is_causal=is_causal)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", older)
    assert torch.allclose(causal_attention(*tensors), shared, atol=1e-6)


def test_in_fp16_the_gradients_of_unlikely_tokens_are_not_zeros(torch, monkeypatch):
    from calib.measure.machine import find_machine
    from calib.measure.training import Trainer

    kept, loss_of = [], torch.nn.functional.cross_entropy

    def watched(logits, targets):
        logits.register_hook(lambda gradient: kept.append(float((gradient != 0).float().mean())))
        return loss_of(logits, targets) / 1e5  # as small as among a real step's tokens and vocabulary

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", watched)
    Trainer(find_machine(cpu=True, dtype="fp16"), Configuration(architecture=SMALL, seq_len=8, micro_batch=2))
    assert kept[-1] > 0.99


def test_a_narrow_type_is_what_the_products_run_in(torch):
    from calib.measure.machine import find_machine
    from calib.measure.training import Trainer

    trainer = Trainer(find_machine(cpu=True, dtype="bf16"), Configuration(architecture=SMALL, seq_len=8, micro_batch=2))
    trace, seconds = trainer.record(steps=1)
    products = [event for event in json.loads(trace)["traceEvents"] if event["name"] == "aten::mm"]
    assert {event["args"]["Input type"][0] for event in products} == {"c10::BFloat16"}
    assert len(seconds) == 1
