"""A launch's center takes no checkpoint of another job."""

from easgd.protocol import messages as m
from support.world import World


def test_a_named_job_is_seeded_and_joined_only_from_its_own_past():
    other = World(job_id="rate-1").join("attic").report().resume_info
    world = World(job_id="rate-2")
    assert isinstance(world.join("attic", resume_info=other).welcome, m.Refused)
    own = world.join("attic").report().resume_info
    assert "another job" in world.join("rented", resume_info=other).welcome.reason
    world.restart(downtime=1, snapshot=False)
    assert world.join("attic", resume_info=own).welcome.start == "seed"
