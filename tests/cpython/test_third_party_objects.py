"""Scripts that use objects of popular libraries, which pickle refuses or reduces in a way of its own."""


def test_a_pydantic_model_and_its_error_arrive_as_themselves(program):
    lines = program("""
        import pydantic

        class Parcel(pydantic.BaseModel):
            grams: int = pydantic.Field(lt=100)

        def repack(parcel, grams):
            return Parcel(grams=parcel.grams + grams)

        with aw.Pool(1) as pool:
            print(pool.submit(repack, Parcel(grams=1), 2).result() == Parcel(grams=3))
            error = pool.submit(repack, Parcel(grams=1), 200).catch(lambda error: error).result()
            print(type(error).__name__, error.errors()[0]["loc"])
    """).output()
    assert lines == ["True", "ValidationError ('grams',)"]


def test_a_librarys_unpicklable_object_is_the_workers_own(program):
    lines = program(
        """
        from loguru import logger

        logger.add("script.log")
        with aw.Pool(1) as pool:
            for _ in range(2):
                print(pool.submit(lambda: logger is sys.modules["loguru"].logger).result())
        """,
        flags=(),
    ).output()
    assert lines == ["True", "True"]


def test_a_worker_does_not_keep_the_closures_of_finished_jobs(program):
    lines = program("""
        import tracemalloc

        def create_job(payload):
            return lambda: len(payload)

        with aw.Pool(1, initializer=tracemalloc.start) as pool:
            for _ in range(60):
                job = create_job(os.urandom(2**20))
                assert [pool.submit(job).result() for _ in range(3)] == [2**20] * 3
            print(pool.submit(tracemalloc.get_traced_memory).result()[0] // 2**20)
    """).output()
    assert int(lines[0]) < 10
