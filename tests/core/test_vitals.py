from headrace.core.vitals import Reading, Vitals


def test_a_restored_counter_starts_at_0_and_a_gauge_keeps_its_value():
    def readings(count):
        return [Reading("a_total", "", count, {"table": "t"}), Reading("level", "", count)]

    vitals = Vitals(read=lambda: readings(1007))
    vitals.mark_start(readings(1000))
    assert [reading.value for reading in vitals.since_start()] == [7, 1007]
