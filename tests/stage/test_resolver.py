from batchyard.errors import LoadError
from batchyard.messages import SourceResolution
from batchyard.stage.models.resolver import MAX_CONCURRENT_CHECKS, SourceResolver
from tests.stacks import resource, served


class Bench:
    def __init__(self):
        self.now, self.asked, self.threads, self.broken = 0, [], [], False
        self.checker = SourceResolver(self._check, lambda: None, lambda: self.now, self.threads.append)

    def _check(self, draft):
        self.asked.append(self.now)
        if self.broken:
            raise LoadError("the hub is away")
        return SourceResolution(f"{draft.source}@1")

    def follow(self, *drafts):
        self.checker.follow(drafts)
        while self.threads:
            self.threads.pop()()
        return self.checker.results()


def draft(source="hf://org/model"):
    return served(resource("m", source=source)).revision


def test_a_draft_is_checked_once_and_forgotten_with_the_registry():
    bench = Bench()
    assert (
        bench.follow(draft()) == bench.follow(draft()) == {draft().id: SourceResolution("hf://org/model@1")}
    )
    assert (bench.asked, bench.follow()) == ([0], {})


def test_a_failure_stands_while_it_is_tried_ever_less_often():
    bench = Bench()
    bench.broken = True
    for bench.now in range(200):
        assert bench.follow(draft())[draft().id].error == "the hub is away"
    assert bench.asked == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    bench.now, bench.broken = 300, False
    assert bench.follow(draft())[draft().id].error is None


def test_a_silent_hub_holds_up_no_other_kind_of_source():
    bench, on_the_hub, local = Bench(), [draft(f"hf://org/m{n}") for n in range(50)], draft("file:///m")
    bench.checker.follow(on_the_hub)
    hung, bench.threads[:] = list(bench.threads), []
    assert (len(hung), list(bench.follow(*on_the_hub, local))) == (MAX_CONCURRENT_CHECKS, [local.id])
    hung[0]()
    assert len(bench.checker.results()) == 51 - (MAX_CONCURRENT_CHECKS - 1)
