-- Notifies the calling process itself, which is how its other threads wake the thread that takes work.
--
-- ARGV: pool, stage, shm domain, process

notify(ARGV[4])
