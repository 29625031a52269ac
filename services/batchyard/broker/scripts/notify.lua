-- A process rings for itself: one of its threads has news for the one that takes work.
-- ARGV: pool, stage, place, process

ring(ARGV[4])
