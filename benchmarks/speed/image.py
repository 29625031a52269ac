"""ResNet-50, with 16 callers who each send one 1280 by 960 JPEG a request."""

from batchyard.hardware import has_cuda_driver
from benchmarks.scenario import Target
from benchmarks.speed import entrants, races, reports, workloads


def run(options: races.RaceOptions) -> list[Target]:
    image, batches = workloads.image(), (1, 4, 16) if has_cuda_driver() else (1, 4)
    peers = [races.at_its_best(each, image, batches) for each in entrants.ON_TORCH]
    with races.lined_up(entrants.ours(image), entrants.bare(image), *peers) as field:
        results = races.race(field, options)
    reports.show(results, "image")
    return [results.at_least(1.4, results.fastest(entrants.ON_TORCH)), results.at_least(0.9, entrants.BARE)]
