"""What `enqueue` gives a workflow: a `Job` whose methods are operations of that workflow."""

from typing import Any

from anyworker.promise.promise import Promise
from anyworker.queue.client import QueueClient
from anyworker.queue.job import Job
from anyworker.stores import codec
from anyworker.tasks.operations import run_step
from anyworker.tasks.program import OperationResolver, require_program


class ChildJob(Job):
    """It has only the fields that are the same in every replay."""

    def __init__(self, child: OperationResolver, client: QueueClient) -> None:
        operation, call = child.operation, child.children_call
        job_id, data = codec.decode_name(operation.child_id or ""), codec.decode(call.data_texts[0])
        super().__init__(
            job_id, operation.name, data, "waiting", priority=call.options.priority, queue_name=client.name
        )
        self._result, self._client = child.promise, client

    def wait(self) -> Promise[Any]:
        return self._result.then(None)

    def cancel(self) -> Promise[bool]:
        async def cancel(job_id: str) -> Any:
            return await self._client.cancel_job(job_id)

        return run_step(cancel, self.id)

    def send_signal(self, name: str, value: Any = None) -> Promise[bool]:
        async def send_signal(job_id: str, name: str, value: Any, signal_id: str) -> Any:
            return await self._client.send_signal(job_id, name, value, signal_id)

        # The id is fixed, so that a step that runs twice sends one signal.
        return run_step(send_signal, self.id, name, value, require_program("send_signal").create_id())
