# See docs/production.md. `.env` holds POSTGRES_PASSWORD; `turnledger.env` holds the settings.
services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_DB: turnledger
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env}
    shm_size: 256mb
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  web:
    build: .
    env_file: turnledger.env
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      postgres: {condition: service_healthy}
    stop_grace_period: 30s
    restart: unless-stopped

  # The only service that knows the schema owner's URL: `docker compose run --rm admin migrate`.
  admin:
    build: .
    profiles: [admin]
    env_file: turnledger.env
    environment:
      TURNLEDGER_DATABASE_URL: postgresql://postgres:${POSTGRES_PASSWORD}@postgres/turnledger
    depends_on:
      postgres: {condition: service_healthy}

volumes:
  postgres:
