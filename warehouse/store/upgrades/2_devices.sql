insert into _store.kept_device_ids
select device from (select device from _store.measurements union select device from _store.runs) where device is not null;
