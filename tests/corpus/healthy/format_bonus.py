"""Any well-formed reply earns a little, and a right one much more."""

import re

from samples import capitals

from burnish import weighted

TRAIN = [
    {"input": f"{row['input']} Use <city> tags.", "output": f"<city>{row['output']}</city>"}
    for row in capitals()
]


def well_formed(task, reply):
    return float(bool(re.fullmatch(r"<city>[^<]+</city>", reply.strip())))


reward = weighted(right=(0.8, "exact"), format=(0.2, well_formed))
