create table payments (
  event text not null,
  payment text not null,
  customer text,
  amount bigint not null,
  currency text not null
);
