"""A server's own session, through which it loads a checkpoint's rows."""

from functools import partial

from tests.simulator.client import Client


class Loader:
    def __init__(self, server):
        self.is_open = False
        self.client = Client(server.world, server.host, self._script)
        self._server = server
        self.client.on_exit = partial(server.after, 0, lambda: None)

    @property
    def is_usable(self):
        session, node = self.client.session, self._server.node
        has_ended = session and session.id <= node.view.version and session.id not in node.replica.sessions
        return self.client.is_alive and not has_ended

    def adopt(self, definition):
        return self.client.adopt(definition)

    async def perform(self, call):
        server, client, outcome = self._server, self.client, []
        client.after(0, client.submit, call, lambda error: server.after(0, outcome.append, error))
        await server.shell.until(lambda: outcome or not client.is_alive)
        if error := outcome[0] if outcome else client.session.ended:
            raise error

    def _script(self, client):
        yield from client.open_session(restorer=True)
        yield lambda: client.session.view.version
        self._server.after(0, setattr, self, "is_open", True)
        while not client.world.is_work_done or client.world.scheduler.is_restoring:
            yield from client.sleep(0.5)
        yield from client.close_session()
