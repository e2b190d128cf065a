"""From what earlier releases stored to what the code reads today. Nothing else knows an old format."""

from fastdist._migrations.models import model_fields as model_fields
from fastdist._migrations.pickles import averages_state as averages_state
from fastdist._migrations.pickles import keep_old_names as keep_old_names
from fastdist._migrations.pickles import model_ema_state as model_ema_state
from fastdist._migrations.pickles import variable_state as variable_state
from fastdist._migrations.runs import run_state as run_state
