"""Running a step again after an OOM, at a safer setting, so that the run learns what it would have with no OOM.

`ladder` lists the settings and remembers which have failed, and `rungs` puts one on a model. `rewind` undoes a failed
attempt, `ranks` and `collectives` keep other processes out of it, and when nothing is left to try, `last_step` saves
and `ending` says why. `training` and `evaluation` put these to work.
"""
