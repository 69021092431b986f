import os
import signal

# Set before the libraries load, and inherited by the commands that tests start.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    RAY_USAGE_STATS_ENABLED="0",
    OMP_NUM_THREADS="1",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
)

from hypothesis import settings

from sb3_ext.storage.compiled import announce_compiling

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

announce_compiling()  # now, and not on the standard error of whichever test is the first to compile

# A shell starts a background job with SIGINT ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
