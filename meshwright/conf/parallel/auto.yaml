# The planner chooses these. It also chooses the micro-batch size, the stage cuts, sharding, recomputation and
# sequence parallelism, unless they are set.
dp: auto
cp: auto
ep: auto
mp: auto
pp: auto
schedule: auto
chunks: auto
