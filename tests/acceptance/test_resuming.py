from standins.resuming import kill_and_resume


def test_fifty_kills_give_the_uninterrupted_answer(site):
    assert kill_and_resume(site, rounds=50) == 50
