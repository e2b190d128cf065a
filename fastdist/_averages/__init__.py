"""Whatever averages a variable: moving averages, and batch norm's moving statistics."""
