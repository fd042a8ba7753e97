"""The baseline schedule: TTME's implementation of Algorithm 1, with a barrier after each phase."""

from dataclasses import replace

from ttme.methods import TTME
from ttme.methods.ttme import direction_planner


class BarrierTTME(TTME):
    """Select for each parent in turn, adapt all, generate and evaluate all, then update both memories."""

    def __init__(self, context, **options):
        self._pending_tasks = []
        self._buffered_observations = []

        def create_tracked_task(coroutine):
            self._pending_tasks.append(context.create_task(coroutine))
            return self._pending_tasks[-1]

        super().__init__(replace(context, create_task=create_tracked_task), **options)

    async def _drain_tasks(self):
        while self._pending_tasks:
            await self._pending_tasks.pop()

    async def plan(self, step, parents):
        plan = await super().plan(step, parents)
        await self._drain_tasks()
        return plan

    async def observe(self, step, outcomes, best):
        self._buffered_observations.append((step, outcomes, best))
        if step == self.next_update(step):
            while self._buffered_observations:
                await super().observe(*self._buffered_observations.pop(0))
            await self._drain_tasks()


def install_barrier_schedule():
    from ttme.search import method_runner

    method_runner.TTME = BarrierTTME
    merge_selected_ids = direction_planner.DirectionPlanner._merge_selected_ids

    async def merge_after_selection(self, previous_ids, selection):
        if selection:
            await selection
        return await merge_selected_ids(self, previous_ids, selection)

    direction_planner.DirectionPlanner._merge_selected_ids = merge_after_selection
