"""A fit for other processes: `script.py DIRECTORY`, then `kill`, `orphan` or `PORT RANK`."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import optax

from safetrain import fit
from tests.training.common import DATA, noisy_loss, start


def run(params=None, **options):
    options = {"epochs": 3, "batch_size": 4, "validation_data": DATA, "patience": 5, **options}
    return fit(noisy_loss, params or start(), optax.adam(0.05), DATA, **options)


def kill_during_third_save(directory):
    while not any(directory.glob("3.*tmp*/*")):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def die_and_leave_a_worker(*_):
    if worker := os.fork():
        print(worker, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    os.closerange(0, 3)
    time.sleep(120)
    os._exit(0)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if sys.argv[2] == "kill":
        threading.Thread(target=kill_during_third_save, args=[directory], daemon=True).start()
        run(checkpoint_dir=directory, checkpoint_every=2)
    elif sys.argv[2] == "orphan":
        run(checkpoint_dir=directory, callback=die_and_leave_a_worker)
    else:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
        mesh = jax.make_mesh((2,), ("data",))
        params = jax.device_get(start())
        split = jax.NamedSharding(mesh, jax.P("data"))
        params["w"] = jax.make_array_from_callback((4, 4), split, params["w"].__getitem__)
        run(params, epochs=1, mesh=mesh, checkpoint_dir=directory)
        result = run(params, mesh=mesh, checkpoint_dir=directory, to_host=True)
        print("RESULT", json.dumps([result.params["w"].tolist(), result.history]))
