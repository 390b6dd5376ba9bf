"""Plans: no GPU kernel's result reaches a user before it has agreed with the reference there.

A plan is a backend and its tile. Each kind of work has a short ordered list of them.

| plan.py    | a plan, and the reference as the last one                        |
| jobs.py    | one forward or backward pass, which any plan can run             |
| samples.py | a small problem that takes the same compiled kernels as another  |
| trials.py  | runs a plan on such a sample, and compares it with the reference |
| trust.py   | when a trial may run, and the same guard for any other kernel    |
| orders.py  | the orders that were measured on a chip                          |
| planner.py | picks the first plan that passes its trial, and remembers it     |
| works.py   | the typical work that `check` and `tune` go through              |
| survey.py  | tries and times all the plans of a job                           |
"""

from lateops._backends.plans.planner import Planner
from lateops._backends.plans.trust import close, trusted

__all__ = ["Planner", "close", "trusted"]
