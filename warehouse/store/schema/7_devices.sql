-- The devices as of the last ingestion, with those of calib.toml: one row, a JSON array.
create table if not exists _store.catalogue (devices varchar not null);

-- The device ids that the warehouse held when it was upgraded. They stay, even where calib has since learnt the part.
create table if not exists _store.kept_device_ids (device varchar not null);

create or replace view devices as
select id as device, * exclude (id, peak_tflops),
       peak_tflops.fp64 as fp64_tflops, peak_tflops.fp32 as fp32_tflops, peak_tflops.tf32 as tf32_tflops,
       peak_tflops.fp16 as fp16_tflops, peak_tflops.bf16 as bf16_tflops, peak_tflops.fp8 as fp8_tflops,
       peak_tflops.int8 as int8_tflops, peak_tflops.fp4 as fp4_tflops
from (
    select unnest(from_json(devices, '[{
        "id": "varchar", "name": "varchar", "generation": "varchar", "year": "integer",
        "peak_tflops": "map(varchar, double)", "memory_gib": "double", "memory_gb_per_s": "double", "l2_mib": "double",
        "link": "varchar", "link_gb_per_s": "double", "nvlink_domain": "integer", "sms": "integer",
        "power_w": "double", "source": "varchar"
    }]'), max_depth := 2)
    from _store.catalogue
);
