"""Average each list of a Parquet column on a local Dask cluster, one row group a task.

    python dask_shards.py FILE.parquet COLUMN

Dask does the scheduling. Each worker picks its own place, and tensors travel as pickles.
"""

import os
import sys

import pyarrow.parquet as pq
from dask.distributed import Client, LocalCluster, get_worker

import hal


def worker_place():
    """The workers take turns over the best backend's devices, unless HAL_PLACE names one."""
    best = hal.default_place()
    if "HAL_PLACE" in os.environ:
        return best
    devices = [place for place in hal.places() if place.backend == best.backend]
    return devices[get_worker().name % len(devices)]


def pool_group(path, column, group):
    lists = pq.ParquetFile(path).read_row_group(group, [column])[column]
    shard = hal.from_arrow(lists, worker_place(), nulls="empty")
    # A tensor arrives on the place that it left, and the client may have no such device.
    return hal.ops.sequence_pool(shard, "mean").to("cpu")


def pool_file(client, path, column):
    groups = range(pq.ParquetFile(path).num_row_groups)
    tasks = [client.submit(pool_group, path, column, group) for group in groups]
    return hal.concatenate(client.gather(tasks))


def main(path, column):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status pages, too
    )
    with cluster, Client(cluster) as client:
        print(pool_file(client, path, column).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
