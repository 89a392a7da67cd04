"""The benchmark grid behind `hal bench`: its workloads, its cells, their timing and checking."""
