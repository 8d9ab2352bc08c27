"""Tables when workers, and servers, are on several hosts."""

import psutil
import pytest
import torch
import zmq

from paralleltrain import ParallelTrainError
from paralleltrain.embeddings import HostDeviceMix, ParameterServer, client
from paralleltrain.errors import ServerError
from paralleltrain.transport import keys, messaging
from paralleltrain.transport.addresses import Address
from tests.support import recommender as rec
from tests.support.helpers import assert_close, listener
from tests.support.tables import trained


@pytest.mark.parametrize(
    "placement",
    [None, HostDeviceMix(vocab_cache_size=14), ParameterServer(servers=3, hosts="all")],
    ids=["replicated", "host", "servers"],
)
def test_hosts_train_tables_as_one(cluster, placement):
    model, batches = rec.Recommender(), rec.clicks(12)
    expected = (rec.with_placed_tables if placement else rec.with_replicas)(model, batches, 3)
    wrapper = cluster.build(model, 1, 2, **rec.options(table_placement=placement))
    wrapper.fit(batches[:6])
    wrapper.fit(batches[6:])
    assert_close(trained(wrapper), expected)
    assert len(wrapper.server_pids) == 2 * isinstance(placement, ParameterServer)
    model.deep.weight.data.neg_()
    assert_close(wrapper.predict(batches), model(torch.cat([ids for ids, _ in batches])))


def test_losing_a_servers_host_ends_the_run(cluster):
    def leave(event):
        cluster.hosts[0].leave()
        cluster.hosts[0].outcome()

    model, batches = rec.Recommender(), rec.clicks(8)
    expected = rec.with_placed_tables(model, batches[:2], 2)
    options = {
        "table_placement": ParameterServer(hosts="remote"),
        "listeners": listener(on_round_end=leave),
    }
    wrapper = cluster.build(model, 1, 1, **rec.options(**options))
    with pytest.raises(ParallelTrainError, match=r"Parameter server 0 on .* resume=True"):
        wrapper.fit(batches)
    assert_close(trained(wrapper), expected)


def test_a_server_answers_no_one_without_its_key(cluster):
    options = rec.options(table_placement=ParameterServer())
    wrapper = cluster.build(rec.Recommender(), 1, **options)
    wrapper.fit(rec.clicks(2))
    sockets = psutil.Process(wrapper.server_pids[0]).net_connections()
    (address,) = {Address(*each.laddr) for each in sockets}
    stranger = client.ServerClient([address], keys.new_secret(), 5)
    with pytest.raises(ServerError, match="closed its connection"):
        stranger.ask_all("ping")
    stranger.close()
    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        plain.connect(f"tcp://{address}")
        plain.send(messaging.pack("ping"))
        assert not plain.poll(300)
    assert wrapper.fit(rec.clicks(2)).batches == 2
