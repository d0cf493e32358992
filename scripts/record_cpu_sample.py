"""Record sample_traces/cpu/ again on this machine, without its host name or paths. It needs PyTorch."""

import gzip
import json
from pathlib import Path

import torch

from calib.measure.catalogue import Configuration, Decoder
from calib.measure.machine import find_machine
from calib.measure.training import Trainer

PATH = Path(__file__).parents[1] / "sample_traces" / "cpu" / "transformer.json.gz"
STEPS = 5
MODEL = Decoder(n_layers=3, d_model=256, n_heads=4, n_kv_heads=4, d_ff=896, mlp="gelu", vocab_size=8192)
KEPT_KEYS = ("schemaVersion", "deviceProperties", "record_shapes", "baseTimeNanoseconds", "calib", "traceEvents")


def main() -> None:
    torch.set_num_threads(1)
    trainer = Trainer(
        find_machine(cpu=True, dtype="fp32"), Configuration(architecture=MODEL, seq_len=192, micro_batch=2)
    )
    recorded = json.loads(trainer.record(STEPS)[0])
    trace = {key: recorded[key] for key in KEPT_KEYS if key in recorded}
    del trace["calib"]["host"]
    PATH.write_bytes(gzip.compress(json.dumps(trace).encode(), mtime=0))
    print(f"Wrote {PATH}")


if __name__ == "__main__":
    main()
