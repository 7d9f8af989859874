/* Completion queues and shared receive queues, and their notifications. */
#include "harness.h"

/* Returns once the receive's result is in the queue of `to`. */
static void deliver(End &from, End &to, ULONG flags = 0, size_t context = 0)
{
    OK(to.receive(8, context));
    OK(from.send(8, flags));
    from.expect(Nd2RequestTypeSend);
}

/* A cancel reports the true result of a request that the driver has completed. */
static void check_not_notified(IND2Overlapped *queue, Request &request)
{
    OK(queue->CancelOverlappedRequests());
    EQUAL(request.end(), ND_CANCELED);
}

SCENARIO(ALWAYS, one_result_ends_all_waiting_notifications_and_no_later_one)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    Request any, solicited, errors;
    EQUAL(b.queue->Notify(3, &any), ND_INVALID_PARAMETER_1);
    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_ERRORS, &errors), ND_PENDING);
    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_SOLICITED, &solicited), ND_PENDING);
    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_ANY, &any), ND_PENDING);
    HOLDS(any.is_pending());
    deliver(a, b);
    OK(any.end());
    OK(solicited.end());
    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_ANY, &any), ND_PENDING);
    check_not_notified(b.queue, any);
    EQUAL(errors.end(), ND_CANCELED);
    b.expect(Nd2RequestTypeReceive);
}

SCENARIO(ALWAYS, a_result_that_comes_before_the_notify_ends_it)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    for (ULONG type : {ND_CQ_NOTIFY_ANY, ND_CQ_NOTIFY_SOLICITED, ND_CQ_NOTIFY_ANY}) {
        HOLDS(b.is_quiet());
        deliver(a, b, ND_OP_FLAG_SEND_AND_SOLICIT_EVENT);
        OK(b.request.end(b.queue->Notify(type, &b.request)));
        EQUAL(b.queue->Notify(type, &b.request), ND_PENDING);
        check_not_notified(b.queue, b.request);
        b.expect(Nd2RequestTypeReceive);
    }
}

SCENARIO(ALWAYS, a_solicited_notification_waits_for_the_flag_or_a_failure)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_SOLICITED, &b.request), ND_PENDING);
    deliver(a, b);
    b.expect(Nd2RequestTypeReceive);
    check_not_notified(b.queue, b.request);

    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_SOLICITED, &b.request), ND_PENDING);
    deliver(a, b, ND_OP_FLAG_SEND_AND_SOLICIT_EVENT);
    OK(b.request.end());
    b.expect(Nd2RequestTypeReceive);

    EQUAL(b.queue->Notify(ND_CQ_NOTIFY_SOLICITED, &b.request), ND_PENDING);
    OK(b.receive(8));
    OK(b.pair->Flush());
    OK(b.request.end());
}

SCENARIO(ALWAYS, a_queue_that_overflows_tells_every_notification)
{
    End end(nullptr, 2);
    EQUAL(end.queue->Notify(ND_CQ_NOTIFY_ERRORS, &end.request), ND_PENDING);
    for (int index = 0; index < 3; index++)
        OK(end.receive(8));
    OK(end.pair->Flush());
    EQUAL(end.request.end(), ND_BUFFER_OVERFLOW);
    end.expect(Nd2RequestTypeReceive, ND_CANCELED);
    end.expect(Nd2RequestTypeReceive, ND_CANCELED);
    HOLDS(end.is_quiet());
    EQUAL(end.request.end(end.queue->Notify(ND_CQ_NOTIFY_ANY, &end.request)), ND_BUFFER_OVERFLOW);
}

SCENARIO(ALWAYS, a_resize_keeps_the_results_which_come_in_batches)
{
    End a, b(nullptr, 4);
    ND2_RESULT results[8];
    join(a, b);
    for (int index = 0; index < 7; index++) {
        if (index == 3) {
            EQUAL(b.queue->Resize(0), ND_INVALID_PARAMETER);
            EQUAL(b.queue->Resize(limits.MaxCompletionQueueDepth + 1), ND_INVALID_PARAMETER);
            EQUAL(b.queue->Resize(2), ND_BUFFER_OVERFLOW);
            OK(b.queue->Resize(8));
        }
        deliver(a, b, 0, index);
    }
    EQUAL(b.queue->GetResults(results, 0), 0);
    EQUAL(b.queue->GetResults(results, 2), 2);
    /* A queue pair that is released moves the queue's results aside. They must still come first. */
    Com<IND2QueuePair> other;
    OK(adapter->CreateQueuePair(IID_IND2QueuePair, b.queue, b.queue, nullptr, 1, 1, 1, 1, 0, other.out()));
    other.release();
    deliver(a, b, 0, 7);
    EQUAL(b.queue->GetResults(results + 2, 6), 6);
    for (int index = 0; index < 8; index++)
        EQUAL(results[index].RequestContext, index);
}

static void share_receives(IND2SharedReceiveQueue *shared, End &owner, int count)
{
    for (int index = 0; index < count; index++) {
        ND2_SGE buffer = owner.piece(8 * index, 8);
        OK(shared->Receive((void *)size_t(index), &buffer, 1));
    }
}

SCENARIO(ALWAYS, queue_pairs_take_shared_receives_in_turn_and_a_send_waits_for_one)
{
    auto shared = new_shared_queue(4, 0);
    End owner, clients[2], first(shared), second(shared), *servers[] = {&first, &second};
    join(clients[0], first), join(clients[1], second);
    EQUAL(first.receive(8), ND_INVALID_DEVICE_REQUEST);
    for (int index = 0; index < 4; index++) {
        End &client = clients[index % 2];
        fill(client.memory, 8, index + 1);
        OK(client.send(8));
        if (index == 0) {
            /* For longer than a queue pair with its own receives would let the send wait. */
            Sleep(700);
            share_receives(shared, owner, 4);
        }
        EQUAL(servers[index % 2]->expect(Nd2RequestTypeReceive).RequestContext, index);
        client.expect(Nd2RequestTypeSend);
        HOLDS(!memcmp(owner.memory + 8 * index, client.memory, 8));
    }
}

SCENARIO(ALWAYS, a_shared_queue_refuses_what_it_cannot_hold_and_can_grow)
{
    auto shared = new_shared_queue(4, 0);
    End owner;
    ND2_SGE three[] = {owner.piece(0, limits.MaxTransferLength), owner.piece(0, 1), owner.piece(0, 1)};
    EQUAL(shared->Receive(nullptr, three, 3), ND_DATA_OVERRUN);
    EQUAL(shared->Receive(nullptr, three, 2), ND_BUFFER_OVERFLOW);
    share_receives(shared, owner, 4);
    EQUAL(shared->Receive(nullptr, nullptr, 0), ND_NO_MORE_ENTRIES);
    EQUAL(shared->Modify(3, 0), ND_BUFFER_OVERFLOW);
    EQUAL(shared->Modify(limits.MaxSharedReceiveQueueDepth + 1, 0), ND_INVALID_PARAMETER);
    OK(shared->Modify(0, 0));
    OK(shared->Modify(8, 0));
    share_receives(shared, owner, 4);
    EQUAL(shared->Receive(nullptr, nullptr, 0), ND_NO_MORE_ENTRIES);
}

SCENARIO(ALWAYS, a_shared_queue_notifies_below_its_latest_threshold)
{
    for (ULONG at_first : {6, 0, 2}) {
        auto shared = new_shared_queue(8, at_first);
        End client, server(shared);
        Request first, second;
        auto take_one = [&] {
            OK(client.send(8));
            client.expect(Nd2RequestTypeSend);
        };
        share_receives(shared, server, 8);
        join(client, server);
        EQUAL(shared->Notify(&first), ND_PENDING);
        take_one(), take_one();
        check_not_notified(shared, first);

        EQUAL(shared->Notify(&first), ND_PENDING);
        EQUAL(shared->Notify(&second), ND_PENDING);
        OK(shared->Modify(0, at_first == 6 ? 0 : 6));
        take_one();
        OK(first.end());
        OK(second.end());
    }
}
