"""The spaces of each role. A pool without roles has one, named None."""

from typing import Any

from rollout._exchange import Exchange
from rollout.errors import EnvError
from rollout.member import Member, envs_in_words
from rollout.messages import NewRole


class Roles:
    def __init__(self, exchange: Exchange) -> None:
        self.spaces: dict[Any, tuple[Any, Any]] = {}  # (observation, action), in order of number
        self._exchange = exchange
        self._first_seen: dict[str | None, str] = {}

    def admit(self, member: Member, role: NewRole) -> None:
        """Give a worker's new role the pool's number for it. Its spaces must agree."""
        from rollout import spaces  # Gymnasium's import should overlap the workers' start

        env_ids = member.post.env_ids(role.env)
        who = envs_in_words(env_ids) + role.agent
        try:
            pair = role.spaces.unpack()
        except Exception as error:
            raise EnvError(f"the spaces of {who} cannot be unpickled: {error}", env_ids) from error
        if role.name not in self.spaces:
            self.spaces[role.name] = pair
            self._first_seen[role.name] = who
            self._exchange.observations.append(spaces.layout_of(pair[0]))
            self._exchange.actions.append(spaces.layout_of(pair[1], action=True))
            if self._exchange.roles is not None:
                self._exchange.roles.append(role.name)
        for what, known, found in zip(
            ("observation", "action"), self.spaces[role.name], pair, strict=True
        ):
            if not spaces.same(known, found):
                fix = (
                    "give them different roles" if role.name else "serve both with Pool(roles=...)"
                )
                raise EnvError(
                    f"{what} spaces differ: {self._first_seen[role.name]} has {known}, "
                    f"but {who} has {found}; {fix}",
                    env_ids,
                    "build",
                )
        member.lane.add_role(list(self.spaces).index(role.name))
