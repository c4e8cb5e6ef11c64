from typing import Annotated, Generic, Literal, NewType, ParamSpec, TypeVar, TypeVarTuple, get_args

from tests.differential.calls import submit

UserId = NewType("UserId", int)
T = TypeVar("T", bound=int, covariant=True)
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")


class Box(Generic[T]):
    pass


class IdBox(Box[UserId]):
    pass


Alias = Annotated[Box[int] | None, Literal["a"]]
submit(lambda: (Box.__parameters__[0] is T, T.__bound__, T.__covariant__))
submit(lambda: (get_args(IdBox.__orig_bases__[0])[0] is UserId, UserId(3), UserId.__supertype__))
submit(lambda box: box.__orig_class__ == Box[int], Box[int]())
submit(lambda: repr(Alias))
submit(lambda: (repr(P), P.args.__origin__ is P, repr(Ts)))
