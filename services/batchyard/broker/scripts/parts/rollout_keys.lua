-- This part of the rollouts' scripts names their keys.

-- This set holds the ids of the candidates that have evidence. Only the controller adds and removes them.
local ROLLOUTS = PREFIX .. 'rollouts'

-- This hash holds one candidate's evidence. Its fields are:
--   changed          when it was opened, or last added to
--   examples         '' if the examples have passed, or else the failure; it is absent until they have run
--   runner, lease    the gateway that is running the examples, and when its lease expires
--   n:NAME[:KEY]     a field of `RolloutCounts`, or one entry of a field that is a map
local function rollout_key(id) return PREFIX .. 'rollout:' .. id end

