-- A stored state lays out its shapes by column, so those of format 1 are computed again. Acceptances stay.
delete from _store.drift_memories;
