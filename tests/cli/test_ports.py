from surehand.cli.ports import free_ports


def test_free_ports_are_none_that_a_new_connection_could_take():
    ports = free_ports(20)
    assert len(set(ports)) == 20
    assert max(ports) < 32_768  # Where Linux begins to hand them out
